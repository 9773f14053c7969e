"""The public API on SmolLM2-135M."""

import subprocess
import sys

import psutil
import pytest

import numadeck
from numadeck.monitor import Monitor
from numadeck.runtime.starting import load_runner
from numadeck.settings import DEFAULT_MODEL, Settings
from tests.support.tiny_models import tiny_model

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def model():
    with numadeck.load(DEFAULT_MODEL, device="cpu", context=256) as loaded:
        yield loaded


def ask(model, messages):
    pieces = list(model.chat(messages, max_tokens=32, temperature=0))
    return "".join(piece.text for piece in pieces), pieces[-1].stats


def test_a_sensible_reply_streams_and_ends_by_itself(model):
    pieces = list(model.chat(QUESTION, max_tokens=64, temperature=0))
    assert "".join(piece.text for piece in pieces).startswith("The capital of France is Paris.")
    assert len(pieces) > 5
    assert pieces[-1].stats.finish_reason == "stop"


def test_raw_text_is_continued(model):
    pieces = model.generate("one, two, three,", max_tokens=3, temperature=0)
    assert "".join(piece.text for piece in pieces) == " four, five"


def test_a_second_turn_reuses_the_cache_and_gives_the_same_text(model):
    answer, first = ask(model, QUESTION)
    messages = [
        *QUESTION,
        {"role": "assistant", "content": answer},
        {"role": "user", "content": "And of Italy?"},
    ]
    reused, warm = ask(model, messages)
    model.logits([0] * model.context)  # Takes every page.
    fresh, cold = ask(model, messages)
    assert warm.cached_tokens == first.prompt_tokens + first.generated_tokens - 1
    assert cold.cached_tokens == 0
    assert reused == fresh
    assert "Rome" in fresh


def test_a_long_prompt_is_refused_and_the_model_stays_usable(model):
    with pytest.raises(numadeck.PromptError, match=r"context of 256\. Shorten"):
        model.chat([{"role": "user", "content": "word " * 300}])
    assert "Paris" in ask(model, QUESTION)[0]


def test_a_wrong_path_is_named(tmp_path):
    with pytest.raises(numadeck.CheckpointError, match="no such model"):
        numadeck.load(tmp_path / "no such model")


def test_an_unsupported_architecture_gets_the_nearest_names():
    tiny = tiny_model()
    odd = tiny.variant(tiny.config | {"architectures": ["LlamoForCausalLM"], "model_type": "odd"})
    with pytest.raises(numadeck.UnsupportedModelError, match=r"LlamoForCausalLM.*LlamaForCausalLM"):
        numadeck.load(odd.path)


def test_a_broken_file_is_named():
    weights = tiny_model().variant().path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(numadeck.CheckpointError, match=r"model\.safetensors") as caught:
        numadeck.load(weights.parent)
    assert caught.value.remedy


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize("failure", [numadeck.CancelledError, MemoryError])
def test_a_load_that_ends_halfway_frees_its_memory(failure):
    class Halfway(Monitor):
        def progress(self, stage, done, total, unit="bytes"):
            if done > 300 << 20 or done > 0.7 * total > 0:
                raise failure

    before = psutil.Process().memory_info().rss
    with pytest.raises((numadeck.CancelledError, numadeck.FitError)) as kept_alive:
        load_runner(Settings(device="cpu", quant="fp32"), Halfway())
    assert psutil.Process().memory_info().rss - before < 30 << 20, kept_alive


@pytest.mark.usefixtures("model")
def test_the_native_path_imports_nothing_heavy():
    script = (
        "import sys, numadeck\n"
        "assert 'numpy' not in sys.modules\n"
        "import numadeck.protocol.client\n"
        "assert not {'numadeck._native', 'tokenizers'} & sys.modules.keys()\n"
        "model = numadeck.load(device='cpu', quant='q4_0')\n"
        f"list(model.chat({QUESTION}, max_tokens=2))\n"
        "print(*{'torch', 'transformers', 'rich', 'PySide6'} & sys.modules.keys())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, ""), done.stderr


def test_every_export_exists():
    assert all(hasattr(numadeck, name) for name in dir(numadeck))
    assert not hasattr(numadeck, "Runner")
