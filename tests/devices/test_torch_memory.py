import weakref

import pytest
import torch
from numpy.testing import assert_allclose

from numadeck.backends.solo import SoloSequence
from numadeck.backends.torch import matrices
from numadeck.backends.torch.cache import CacheFormat
from numadeck.errors import FitError
from tests.devices.running import TOKENS, Recorder, load
from tests.support.tiny_models import tiny_model


def exhaust(*_):
    """A real failure of torch's allocator."""
    torch.empty(1 << 60, dtype=torch.uint8)


@pytest.fixture
def weights(monkeypatch):
    """Weak references to every matrix that gets loaded."""
    seen, initialise = [], matrices.PlainMatrix.__init__

    def watched(self, values):
        initialise(self, values)
        seen.append(weakref.ref(self.tensors()[0]))

    monkeypatch.setattr(matrices.PlainMatrix, "__init__", watched)
    return seen


def test_a_load_that_runs_out_frees_what_it_took(weights):
    class Exhausting(Recorder):
        def weight_loaded(self, name):
            if name == "layers.1.down":
                exhaust()

    with pytest.raises(FitError, match=r"cpu ran out of memory while loading.*smaller") as caught:
        load(tiny_model("llama"), Exhausting())
    assert caught.value.remedy
    assert len(weights) > 4
    assert not any(weight() is not None for weight in weights)


def test_closing_frees_weights_and_caches(weights):
    backend = load(tiny_model("llama"))
    SoloSequence(backend).forward(TOKENS)
    weights.append(weakref.ref(backend.model.planes(0)[0]))
    backend.close()
    assert not any(weight() is not None for weight in weights)


def test_a_cache_that_does_not_fit_is_explained(monkeypatch):
    monkeypatch.setattr(CacheFormat, "allocate", exhaust)
    with pytest.raises(FitError, match=r"KV cache.*shorter context"):
        load(tiny_model("llama"))


def test_the_model_survives_a_step_that_runs_out(monkeypatch):
    model = tiny_model("llama")
    backend = load(model)
    sequence = SoloSequence(backend)
    with monkeypatch.context() as patch:
        patch.setattr(matrices.PlainMatrix, "multiply", exhaust)
        with pytest.raises(FitError, match="smaller batch"):
            sequence.forward(TOKENS)
    assert_allclose(sequence.forward(TOKENS).logits[0], model.logits(TOKENS)[-1], atol=1e-3)


def test_a_memory_cap_on_the_cpu_is_not_ignored_silently():
    monitor = Recorder()
    load(tiny_model("llama"), monitor, memory_fraction=0.5)
    assert ["no effect" in warning for warning in monitor.warnings] == [True]
