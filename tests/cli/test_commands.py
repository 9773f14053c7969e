import json
import os
import pty
import signal
import subprocess
import sys
import types

import pytest

import numadeck
from numadeck.cli.main import main
from numadeck.cli.terminal import TerminalMonitor
from numadeck.settings import Settings
from tests.support.scripted import scripted_model
from tests.support.tiny_models import tiny_model

PROGRAM = [sys.executable, "-m", "numadeck"]


@pytest.fixture(scope="module")
def tiny():
    return str(tiny_model(tokenizer=True).path)


@pytest.fixture
def cli(monkeypatch, capfd):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["numadeck", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        out, err = capfd.readouterr()
        return types.SimpleNamespace(status=exit.value.code or 0, out=out, err=err)

    return run


@pytest.fixture
def report(cli):
    def run(*arguments):
        done = cli(*arguments, "--json")
        assert done.status == 0, done.err
        return json.loads(done.out)

    return run


def test_version(cli):
    assert cli("--version").out == f"numadeck {numadeck.__version__}\n"


def test_every_setting_has_a_flag(cli):
    shown = cli("plan", "--help").out
    flags = [f"--{name.replace('_', '-')} " for name in Settings.__struct_fields__[1:]]
    assert [flag for flag in flags if flag not in shown] == []


def test_devices(cli, report):
    found = report("devices", "--device", " CPU ", "--dtype", "half")
    assert (found["device"], found["dtype"], found["isas"][-1]) == ("cpu", "fp16", "portable")
    assert os.sched_getaffinity(0) <= {cpu for node in found["nodes"] for cpu in node["cpus"]}
    shown = cli("devices", "--bandwidth").out
    assert all(title in shown for title in ("Nodes of", "Limits", "adamw_torch", "GB/s"))


def test_plan(cli, report, tiny):
    small, large = (report("plan", tiny, "--quant", quant) for quant in ("Q4_0", "fp32"))
    assert (small["architecture"], small["fits"]) == ("LlamaForCausalLM", True)
    assert small["peak_bytes"] < large["peak_bytes"]
    assert {row["tensor"] for row in small["tensors"]} == tiny_model().tensors.keys()
    assert "model.layers.*.mlp.up_proj.weight" in cli("plan", tiny).out
    shown = cli("plan", tiny, "--nodes", "0,0", "--tensors", "--prove").out
    assert all(part in shown for part in ("model.layers.1.mlp", "2 shards", "kernel's account"))


def test_plan_shows_what_the_pools_hold(cli, report, tiny):
    sized = [tiny, "--context", 256, "--cache-tokens", 1024, "--parallel", 3]
    shown = report("plan", *sized)
    [pool] = shown["holdings"]
    assert (pool["tokens"], pool["replies"], pool["size_bytes"]) == (1024, 3, shown["cache_bytes"])
    assert "set by cache_tokens" in cli("plan", *sized).out


def test_a_plan_that_does_not_fit_is_reported_and_its_run_refused(cli, report):
    huge = [Settings().model, "--device", "cpu", "--context", 1 << 24, "--kv", "fp32"]
    assert report("plan", *huge)["fits"] is False
    refused = cli("run", *huge, "--prompt", "Hi")
    assert refused.status == 1
    assert "It would fit with" in refused.err


def test_run_equals_the_python_api(cli, report, tiny):
    with numadeck.load(tiny, quant="q4_0") as model:
        options = {"max_tokens": 9, "temperature": 2, "top_k": 20, "seed": 4}
        raw = "".join(piece.text for piece in model.generate("Hi", **options))
        messages = [{"role": "system", "content": "Be"}, {"role": "user", "content": "Hi"}]
        chat = "".join(piece.text for piece in model.chat(messages, **options))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    arguments = ["run", tiny, "--quant", "q4_0", "--prompt", "Hi", *flags]
    found = report(*arguments, "--raw", "--logprobs", 2)
    assert (found["text"], found["finish_reason"]) == (raw, "length")
    assert (found["prompt_tokens"], found["generated_tokens"], len(found["logprobs"])) == (2, 9, 9)
    assert report(*arguments, "--system", "Be")["text"] == chat
    streamed = cli(*arguments, "--raw")
    assert streamed.out == raw + "\n"
    assert "9 generated" in streamed.err


def test_run_shows_each_task(cli, report):
    labels = {"0": "[bold]x[/bold]", "1": ":smile:"}
    classifier = tiny_model(tokenizer=True, task="classify", id2label=labels).path
    assert all(label in cli("run", classifier, "-p", "Hi").out for label in labels.values())
    found = report("run", classifier, "-p", "Hi")
    assert found["label"] == max(found["scores"], key=lambda score: score["probability"])["label"]
    vector = report("run", classifier, "-p", "Hi", "--task", "embed")["embedding"]
    assert sum(value**2 for value in vector) == pytest.approx(1)
    judge = tiny_model(tokenizer=True, task="reward").path
    found = report("run", judge, "-p", "Hi")
    assert found["tokens"] == ["H", "i"]
    shown = cli("run", judge, "-p", "Hi")
    assert f"Reward {found['score']:.4f}" in shown.out
    assert "no effect" not in shown.err
    assert "no effect" in cli("run", judge, "-p", "Hi", "--top-k", 3).err


def test_bench_needs_no_tokenizer_and_loads_none(cli, report, tiny, monkeypatch):
    monkeypatch.delattr("numadeck.checkpoints.text.loading.load_text")
    sizes = ["--prefill", 16, "--decode", 4, "--depth", 8, "--repeats", 2]
    found = report("bench", tiny_model().path, *sizes)
    assert min(found[key] for key in ("prefill_tps", "decode_tps", "load_s", "read_gbps")) > 0
    assert len(found["decode_samples"]) == 2
    assert "tok/s" in cli("bench", tiny, *sizes).out


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["run", "/no/such/[model]", "-p", "Hi"], 1, "/no/such/[model]"),
        (["run", "TINY", "-p", "x" * 600], 1, "context of 512"),
        (["run", "TINY", "-p", "Hi", "--nodes", "99"], 1, "99"),
        (["devices", "--device", "npu:99"], 1, "npu"),
        (["run", "TINY", "-p", "Hi", "--quant", "q3"], 2, "q4_0"),
        (["run", "TINY", "-p", "Hi", "--top-p", "2"], 2, "top_p"),
        (["run", "TINY", "-p", "Hi", "--raw", "--system", "Be"], 2, "--raw"),
        (["run", "TINY"], 2, "--prompt"),
        (["bench", "TINY", "--repeats", "0"], 2, "repeats"),
        (["serve", "TINY", "--port", "65536"], 2, "--port"),
        (["serve", "TINY", "--queue", "-1"], 2, "--queue"),
        (["frobnicate"], 2, "frobnicate"),
    ],
)
def test_failures_print_one_message(cli, tiny, arguments, status, words):
    done = cli(*(tiny if each == "TINY" else each for each in arguments), "--json")
    assert (done.status, done.out, done.err.count("Error")) == (status, "", 1)
    assert words in done.err
    assert "unexpected" not in done.err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], None),
        (["gui"], None),
        (["gui", "a/b", "--quant", "Q4_0"], Settings(model="a/b", quant="q4_0")),
    ],
)
def test_the_window_gets_what_the_user_gave(cli, monkeypatch, arguments, expected):
    received = []
    app = types.SimpleNamespace(main=lambda settings, demo: received.append(settings) or 0)
    monkeypatch.setitem(sys.modules, "numadeck_gui.app", app)
    assert (cli(*arguments).status, received) == (0, [expected])


def test_a_piped_prompt_and_no_heavy_imports(tiny):
    arguments = ["run", tiny, "-p", "-", "--raw", "--max-tokens", "1", "--device", "cpu", "--json"]
    command = [sys.executable, "-X", "importtime", *PROGRAM[1:], *arguments]
    done = subprocess.run(command, input="\ufeffHé", capture_output=True, encoding="utf-8")
    assert json.loads(done.stdout)["prompt_tokens"] == 3
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "rich", "huggingface_hub", "gguf", "PySide6"}


def test_ctrl_c_ends_a_run_cleanly(tiny):
    command = [*PROGRAM, "bench", tiny, "--repeats", "100000", "--threads", "1"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any("Measuring" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
        assert process.stderr.read().strip() == "Cancelled."


def test_a_terminal_gets_a_bar_with_literal_text(monkeypatch):
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("numadeck.cli.terminal._QUIET_S", 0)
    with os.fdopen(screen, "rb", 0) as shown, os.fdopen(terminal, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        monitor = TerminalMonitor()
        monitor.progress("Fetching [red]", 3 << 30, 6 << 30)
        monitor.warn("Careful.")
        text = b""
        while b"Warning: Careful." not in text:
            text += shown.read(4096)
        monkeypatch.undo()
    assert b"Fetching [red]" in text
    assert b"3.0/6.0 GiB" in text


def test_shell_completion():
    asked = {"_NUMADECK_COMPLETE": "complete_bash", "COMP_WORDS": "numadeck run --qu"}
    environment = {**os.environ, **asked, "COMP_CWORD": "2"}
    done = subprocess.run(PROGRAM, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["--quant"]


def test_run_takes_tools_and_shapes_from_files_as_editors_save_them(report, tmp_path):
    model = str(scripted_model("<think>", "Hm.", "</think>", "So"))
    schema = {"type": "object", "properties": {"city": {"enum": ["Zürich"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "go", "parameters": schema}}]
    for name, value in (("tools", tools), ("schema", schema | {"additionalProperties": False})):
        text = json.dumps(value, indent=2, ensure_ascii=False)
        (tmp_path / name).write_text(text, encoding="utf-16", newline="\r\n")
    run = "run", model, "-p", "Hi", "--max-tokens", "200", "--temperature", "0"
    called = report(*run, "--tools", str(tmp_path / "tools"), "--tool-choice", "go")
    assert called["tool_calls"][0]["arguments"] == {"city": "Zürich"}
    assert json.loads(report(*run, "--json-schema", str(tmp_path / "schema"))["text"]) == {
        "city": "Zürich"
    }
    assert report(*run, "--reasoning-effort", "high")["reasoning"] == "Hm."
    assert report(*run, "--reply-start", "Hm.")["text"] == "</think>So"
    assert report(*run, "--logit-bias", "64=100", "--regex", "[a-z]{3}")["text"] == "aaa"
