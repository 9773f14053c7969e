import json
from contextlib import closing

import numpy as np
import pytest

import numadeck
from numadeck.loading.inspection import inspect_model, preview_load
from numadeck.monitor import Monitor
from numadeck.protocol.shapes import bundled_shapes
from numadeck.runtime.starting import Prepared, load_prepared
from numadeck.runtime.tasks import logits
from numadeck.settings import Settings
from tests.support.tiny_cases import FAMILY_CASES, sampled
from tests.support.tiny_models import tiny_model, tiny_tokens

QUICK = {"device": "cpu", "threads": 1, "quant": "q4_0"}


def test_bundled_shapes_have_the_sizes_of_their_names():
    found = [inspect_model(shape.model, "auto", Monitor()) for shape in bundled_shapes()]
    billions = [each.mapped.summary.parameters / 1e9 for each in found]
    assert billions == pytest.approx([0.062, 1.24, 8.03, 30.5, 34.7, 70.6, 117, 671], rel=0.01)
    assert all(each.checkpoint.name.endswith("(random weights)") for each in found)


@pytest.mark.parametrize("family", sampled(FAMILY_CASES))
def test_any_config_runs_at_the_real_models_size(family, tmp_path):
    real = tiny_model(family).path
    (config := tmp_path / "my shape.json").write_bytes((real / "config.json").read_bytes())
    sizes = [
        preview_load(inspect_model(model, "auto", Monitor()), Settings(model, **QUICK)).review.fit
        for model in (str(real), f"random:{config}")
    ]
    assert sizes[0].weight_bytes == sizes[1].weight_bytes
    with numadeck.load(f"random:{config}", **QUICK) as model:
        assert "my shape (random weights)" in repr(model)
        assert model.logits(tiny_tokens(4)).std() > 0


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_ready_made_blocks_hold_the_same_values(backend):
    folder = tiny_model(hidden_size=96, intermediate_size=256).path
    settings = Settings(f"random:{folder}", backend=backend, **QUICK)
    inspection = inspect_model(settings.model, "auto", Monitor())
    rounding = Prepared(inspection, preview_load(inspection, settings))
    with closing(load_prepared(rounding, Monitor())) as runner:
        expected = logits(runner, tiny_tokens(8), Monitor())
    with numadeck.load(settings.model, backend=backend, **QUICK) as model:
        np.testing.assert_array_equal(model.logits(tiny_tokens(8)), expected)


def test_a_first_run_needs_no_files():
    with numadeck.load(" Random:SMALL", **QUICK) as model:
        pieces = list(model.chat([{"role": "user", "content": "Hé"}], max_tokens=5, seed=1))
    assert len("".join(piece.text for piece in pieces)) == pieces[-1].stats.generated_tokens == 5


def test_wrong_sources(tmp_path):
    with pytest.raises(numadeck.CheckpointError, match="8b-dense"):
        numadeck.load("random:8b")
    with pytest.raises(numadeck.CheckpointError, match=r"no config\.json"):
        numadeck.load(f"random:{tmp_path}")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    with pytest.raises(numadeck.UnsupportedModelError):
        numadeck.load(f"random:{tmp_path}")
