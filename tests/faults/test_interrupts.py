"""Ctrl-C in each stage of the command line."""

import json
import shutil
import signal
import subprocess

import pytest

from numadeck.settings import DEFAULT_MODEL
from tests.faults.commands import start
from tests.support.tiny_models import tiny_model

LONG_PROMPT = "a b " * 1900


def interrupt(process):
    process.send_signal(signal.SIGINT)
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 130, errors
    # Only a search prints anything: what it had measured, if it can stop in time.
    assert output == "" or json.loads(output)["outcome"] == "cancelled"
    assert "Traceback" not in errors
    assert "Error" not in errors


def test_while_the_program_starts():
    with start("run", "any", "-p", "-", python_flags=["-v"], stdin=subprocess.PIPE) as process:
        assert any(line.startswith("import 'typer") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        errors = process.stderr.read()
        assert process.wait(120) == 130
        assert "KeyboardInterrupt" not in errors


@pytest.mark.parametrize(
    ("stage", "arguments"),
    [
        ("Loading weights", ["run", "--prompt", LONG_PROMPT]),
        ("Reading the prompt", ["run", "--prompt", LONG_PROMPT]),
        ("Comparing layers", ["quality", "--quant", "q4_0"]),
        ("Tuning", ["tune", "--budget", 600]),
        pytest.param(
            "Exporting",
            ["export", "--quant", "fp32", "--output", "model.gguf"],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["load", "prefill", "quality", "tune", "export"],
)
def test_in_a_stage_of_the_work(tmp_path, stage, arguments):
    with start(*arguments, DEFAULT_MODEL, "--device", "cpu", "--json", cwd=tmp_path) as process:
        assert any(stage in line for line in process.stderr)
        interrupt(process)
    assert list(tmp_path.iterdir()) == []


def test_a_download_stops_and_the_next_run_completes_it(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    shutil.copytree(tiny_model(tokenizer=True).path, hub.root / "acme/tiny")
    arguments = ["run", "acme/tiny", "--prompt", "Hi", "--max-tokens", 2, "--device", "cpu"]
    hub.cut_after, hub.stall = 300_000, True
    with start(*arguments) as process:
        assert hub.stalled.wait(120)
        interrupt(process)
    hub.cut_after = None
    with start(*arguments) as process:
        _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
