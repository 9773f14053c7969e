import gguf
import numpy as np
import pytest
from msgspec.structs import replace

import numadeck
from numadeck import _native
from numadeck.folders import user_folder
from numadeck.formats import FORMATS
from numadeck.loading.calibration import measuring
from numadeck.loading.calibration.feedback import Feedback
from numadeck.loading.calibration.store import LIMIT_VARIABLE
from numadeck.monitor import Monitor
from numadeck.runtime.starting import prepare
from numadeck.tuning.quality import measure_quality
from tests.support.blocks import gguf_type
from tests.support.tiny_models import tiny_model, tiny_tokens
from tests.tuning.helpers import Listener

STAGE = "Rounding with feedback"


def calibrated(settings, monitor=None, **changes):
    changes = {"quant": "q4_0", "calibrate": True, **changes}
    return prepare(replace(settings, **changes), monitor or Monitor())


def cached_files():
    return {path for path in (user_folder("cache") / "calibration").rglob("*") if path.is_file()}


def correlated(random, tokens, columns):
    inputs = random.normal(0, 1, (tokens, 24)) @ random.normal(0, 1, (24, columns))
    inputs += random.normal(0, 1, inputs.shape)
    return (inputs * random.lognormal(0, 0.5, columns)).astype(np.float32)


def test_feedback_is_the_textbook_method():
    """GPTQ as published: one column at a time, through the inverse's Cholesky factor."""
    random = np.random.default_rng(0)
    inputs, values = correlated(random, 700, 320), random.normal(0, 1, (20, 320)).astype("f4")
    blocks = Feedback(inputs, Monitor()).round(values, "q4_0")
    scales = blocks.reshape(20, -1, 18)[..., :2].copy().view(np.float16)[..., 0].astype(float)
    covariance = inputs.T.astype(float) @ inputs
    energy = covariance.diagonal().copy()
    covariance += np.diag(0.3 * energy + 0.001 * energy.mean())
    order = np.argsort(-energy)
    factor = np.linalg.cholesky(np.linalg.inv(covariance[np.ix_(order, order)])).T
    left, expected = values[:, order].astype(float), np.empty(values.shape)
    for at, column in enumerate(order):
        scale = scales[:, column // 32]
        expected[:, column] = np.clip(np.round(left[:, at] / scale), -8, 7) * scale
        error = (left[:, at] - expected[:, column]) / factor[at, at]
        left[:, at:] -= np.outer(error, factor[at, at:])
    assert (gguf.dequantize(blocks, gguf_type("q4_0")) == expected).mean() > 0.99


@pytest.mark.parametrize("format", [name for name, row in FORMATS.items() if row.error])
def test_feedback_halves_the_error_on_inputs_that_it_has_not_seen(format):
    random = np.random.default_rng(0)
    seen, unseen = np.split(correlated(random, 3000, 512), 2)
    values = random.normal(0, 1, (37, 512)).astype(np.float32)

    def error(blocks):
        return np.square(unseen @ (gguf.dequantize(blocks, gguf_type(format)) - values).T).mean()

    weighted = _native.quantize(values, format, np.square(seen).mean(axis=0))
    assert error(Feedback(seen, Monitor()).round(values, format)) < 0.5 * error(weighted)


def test_dead_and_huge_inputs_leave_the_weights_close():
    random = np.random.default_rng(0)
    inputs, values = correlated(random, 70, 100), random.normal(0, 1, (3, 100)).astype(np.float32)
    inputs[:, :40], inputs[0, 50] = 0, 1e6
    for given in (inputs, 0 * inputs):
        blocks = Feedback(given, Monitor()).round(values, "iq4_nl")
        assert (
            np.square(gguf.dequantize(blocks, gguf_type("iq4_nl"))[:, :100] - values).mean() < 0.1
        )


@pytest.mark.parametrize("case", ["llama", "mixtral"])
def test_each_method_loses_less_than_the_one_before(tiny, case):
    settings = replace(tiny, model=str(tiny_model(case, tokenizer=True).path), quant="q4_0")
    methods = {}, {"calibrate": True, "calibration": "quick"}, {"calibrate": True}
    plain, quick, fed = (
        measure_quality(replace(settings, **each), Monitor(), tokens=1000)[0] for each in methods
    )
    assert plain.weight_bytes == quick.weight_bytes == fed.weight_bytes
    assert plain.kl.value > quick.kl.value > fed.kl.value


def test_rarely_chosen_experts_get_weighted_scales(tiny, monkeypatch):
    def logits(**settings):
        path = tiny_model("mixtral", tokenizer=True).path
        with numadeck.load(str(path), device="cpu", quant="q4_0", calibrate=True, **settings) as m:
            return m.logits(tiny_tokens(12))

    monkeypatch.setattr(measuring, "_LEAST_VISITS", 10**6)
    np.testing.assert_array_equal(logits(nodes="0,0", threads=2), logits(calibration="quick"))


def test_a_cancel_keeps_the_finished_layers_and_a_later_load_goes_on(tiny):
    class Impatient(Monitor):
        def progress(self, stage, done, total, unit="bytes"):
            if (stage, done) == (STAGE, 1):
                self.cancel()

    with pytest.raises(numadeck.CancelledError):
        calibrated(tiny, Impatient())
    first = {path: path.stat().st_ino for path in cached_files() if "layers" in path.name}
    assert {path.name.split(".")[1] for path in first} == {"0"}
    resumed = {name: path.read_bytes() for name, path in calibrated(tiny).rounded.items()}
    assert {path: path.stat().st_ino for path in first} == first
    calibrated(tiny, listener := Listener())
    assert STAGE not in listener.stages
    for path in cached_files():
        path.write_bytes(b"cut off")
    assert {name: path.read_bytes() for name, path in calibrated(tiny).rounded.items()} == resumed


def test_the_cache_stays_within_its_limit_and_the_oldest_files_go(tiny, monkeypatch):
    oldest = set(calibrated(tiny).rounded.values())
    size = sum(path.stat().st_size for path in cached_files())
    monkeypatch.setenv(LIMIT_VARIABLE, str(size * 3 // 2))
    newest = set(calibrated(tiny, quant="iq4_nl").rounded.values())
    assert newest < cached_files()
    assert not oldest <= cached_files()
    assert sum(path.stat().st_size for path in cached_files()) <= size * 3 // 2
    monkeypatch.setenv(LIMIT_VARIABLE, "2kB")
    with pytest.raises(numadeck.NumadeckError, match="its cache may hold"):
        calibrated(tiny)
    assert calibrated(tiny, calibration="quick").importance


@pytest.mark.parametrize(("content", "expected"), [(None, "own.txt"), (b"", "too short")])
def test_a_text_that_cannot_be_used_is_named(tiny, tmp_path, content, expected):
    if content is not None:
        (tmp_path / "own.txt").write_bytes(content)
    with pytest.raises(numadeck.NumadeckError, match=expected):
        calibrated(tiny, calibration_text=str(tmp_path / "own.txt"))
