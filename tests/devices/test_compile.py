import pytest
import torch
from numpy.testing import assert_allclose

from numadeck.backends.torch import compiler, graphs
from numadeck.backends.torch.cache import CacheFormat
from numadeck.errors import SettingsError
from numadeck.hardware import compiling
from tests.devices.running import PROMPT, TOKENS, Recorder, load, logits_of
from tests.runtime.crowd import VOCABULARY, Crowd, Reply
from tests.support.tiny_cases import FAMILY_CASES, sampled
from tests.support.tiny_models import tiny_model


@pytest.fixture
def _without_inductor(monkeypatch):
    """Dynamo still traces, guards and recompiles; only the slow code generation is left out."""
    real = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, options, **rest: real(f, backend="eager", **rest)
    )


def assert_runs_compiled(model, mode, **choices):
    backend = load(model, compile=mode, **choices)
    seconds = backend.compile_seconds
    eager = load(model, **choices)
    for prompt in (PROMPT, 1, 3):
        expected = logits_of(eager, prompt=prompt)
        assert_allclose(logits_of(backend, prompt=prompt), expected, atol=1e-3, rtol=0)
    assert backend.compile_mode == mode
    assert backend.compile_seconds == seconds > 0, "new lengths must not compile again"
    backend.close()


def test_mode_comes_from_the_setting_then_the_environment(monkeypatch):
    assert compiling.resolve_compile("auto") == "off"
    monkeypatch.setenv("NUMADECK_COMPILE", " Script ")
    assert compiling.resolve_compile("auto") == "script"
    assert compiling.resolve_compile("off") == "off"
    monkeypatch.setenv("NUMADECK_COMPILE", "fast")
    with pytest.raises(SettingsError, match="NUMADECK_COMPILE"):
        compiling.resolve_compile("auto")


def test_readiness_depends_on_the_device(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    missing = " ".join(compiling.compile_readiness("cpu").missing)
    assert "no-such-compiler" in missing
    assert "TORCHDYNAMO_DISABLE" in missing
    on_gpu = {check.name for check in compiling.compile_readiness("cuda").checks}
    assert "Triton" in on_gpu
    assert "C++ compiler" not in on_gpu


def test_on_shows_what_is_missing_and_force_tries_anyway(monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("the compiler exploded\nwith a long trace")

    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(torch, "compile", lambda *_, **__: broken)
    model = tiny_model("llama")
    for mode, warning in (("on", "no-such-compiler"), ("force", "exploded")):
        monitor = Recorder()
        backend = load(model, monitor, compile=mode)
        assert [warning in text and "\n" not in text for text in monitor.warnings] == [True]
        assert backend.compile_mode == "off"
        assert_allclose(logits_of(backend), model.logits(TOKENS), atol=1e-3)


def test_only_known_inductor_options_are_passed(monkeypatch):
    import torch._inductor

    assert compiler.inductor_options("cuda")["max_autotune"]
    monkeypatch.setattr(torch._inductor, "list_options", lambda: ["coordinate_descent_tuning", "x"])
    assert compiler.inductor_options("cuda") == {"coordinate_descent_tuning": True}


def test_off_disables_compiling_in_the_whole_process_until_the_last_close():
    def compiles():
        seen = []
        torch.compile(lambda x: x + 1, backend=lambda graph, _: seen.append(1) or graph)(
            torch.ones(2)
        )
        return bool(seen)

    first, second = (load(tiny_model("llama"), compile="off") for _ in range(2))
    first.close()
    assert not compiles()
    second.close()
    assert compiles()


@pytest.mark.parametrize("case", sampled(FAMILY_CASES))
def test_torchscript_gives_the_eager_result(case):
    assert_runs_compiled(tiny_model(case), "script")


def test_torchscript_with_packed_weights_and_cache():
    assert_runs_compiled(tiny_model("llama"), "script", quant="q4_0", kv="q8_0")
    assert_runs_compiled(tiny_model("llama"), "script", quant="q4_0", dtype="bf16")


@pytest.mark.usefixtures("_without_inductor")
@pytest.mark.parametrize(
    ("case", "choices"),
    [
        ("gemma3", {}),
        pytest.param("bloom", {"quant": "q4_0", "kv": "q8_0"}, marks=pytest.mark.slow),
        pytest.param("deepseek_v3", {"kv": "fp16"}, marks=pytest.mark.slow),
    ],
)
def test_stages_trace_whole_with_dynamic_shapes(case, choices):
    assert_runs_compiled(tiny_model(case), "force", **choices)


@pytest.mark.slow
def test_inductor_gives_the_eager_result_and_its_cache_clears():
    assert_runs_compiled(tiny_model("llama"), "on")
    assert compiling.clear_compile_cache() > 0
    assert not compiling.compile_cache_folder().exists()


def test_clearing_an_empty_cache_is_harmless():
    assert compiling.clear_compile_cache() == 0


@pytest.mark.parametrize("case", ["mistral", "bloom"])
def test_graph_decoding_works_from_fixed_buffers(case, monkeypatch):
    """Without a GPU a replay is a call that can only see the recorded step's own tensors."""
    recorded, allocate = [], CacheFormat.allocate
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(graphs, "graphs_available", lambda device: True)
    monkeypatch.setattr(graphs.Recorder, "record", lambda self, work: recorded.append(1) or work)
    monkeypatch.setattr(graphs, "_LENGTH_STEP", 20)
    monkeypatch.setattr(
        CacheFormat, "allocate", lambda *a: [p.fill_(torch.nan) for p in allocate(*a)]
    )
    model = tiny_model(case)
    backend = load(model, compile="force", cache_tokens=512)
    assert "CUDA graphs" in backend.fast_paths
    assert_allclose(logits_of(backend), model.logits(TOKENS), atol=1e-3)
    assert len(recorded) == (1 if case == "mistral" else 2)  # A window bounds the shapes.

    crowd = Crowd(backend)
    replies = crowd.add(*(Reply(TOKENS[:length], 20 - length, length) for length in (3, 5, 9)))
    crowd.finish()
    assert backend.compile_mode == "force"
    for reply in replies:
        expected = model.logits(reply.tokens[:-1])[reply.prompt_length - 1 :, :VOCABULARY]
        assert_allclose(reply.logits, expected, atol=1e-3)
