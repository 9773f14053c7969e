"""Flags, `--json` keys and routes are promised for ever. Add to these tables; never take away."""

import re
from pathlib import Path

import pytest
import typer

from numadeck.cli.app import app
from numadeck.http.admission import Admission
from numadeck.http.app import build_app
from numadeck.http.exchange import Serving
from numadeck.http.switchboard import Switchboard
from numadeck.protocol.server_report import ServerOptions
from numadeck.runtime.models import Models
from tests.cli.test_commands import cli, report, tiny  # noqa: F401

# ruff: noqa: F811 (the imported fixtures)

DOCS = Path(__file__).parents[2] / "docs"
PAGES = ("cli", "python", "tuning", "measuring", "http", "tools")
MANUAL = "".join((DOCS / f"{page}.md").read_text("utf-8") for page in PAGES)
SETTINGS = """
    --profile --task --pooling --draft --device --backend --dtype --isa --compile --layout
    --memory-fraction --quant --head-quant --weight-budget --kv --context --batch --threads --nodes
    --cpus --placement --role-placement --calibrate --no-calibrate --overcommit --no-overcommit
    --calibration --calibration-text
    --parallel --cache-tokens --adapter --cpu-experts --device-layers --kernels --no-kernels
    --hosts --host-layers --host-program
"""
FLAGS = {
    "gui": f"{SETTINGS} --host --remote-program --demo",
    "devices": f"{SETTINGS} --json --bandwidth",
    "plan": f"{SETTINGS} --json --tensors --prove --bandwidth --estimate --depth",
    "recommend": f"{SETTINGS} --json --min-tps --folder --search --measure",
    "trace": f"{SETTINGS} --json --depth --tokens --output -o",
    "sweep": f"""{SETTINGS} --json --vary --prefill --decode --depth --repeats --warm-up
        --no-warm-up --users""",
    "report": "--json --output -o",
    "run": f"""{SETTINGS} --json --prompt -p --system --raw --max-tokens --temperature --top-k
        --top-p --min-p --repetition-penalty --seed --stop --logprobs --document --presence-penalty
        --frequency-penalty --logit-bias --tools --tool-choice --json-schema --regex --grammar
        --reasoning-effort --chat-template-kwargs --reply-start --suffix --dimensions""",
    "bench": f"""{SETTINGS} --json --prefill --decode --depth --repeats --warm-up --no-warm-up
        --users""",
    "quality": f"{SETTINGS} --json --text --encoding --tokens --layers",
    "tune": f"{SETTINGS} --json --budget --goal --memory-cap --max-kl --save --users",
    "history": "--json --kind --model --limit --export --delete",
    "profiles": f"{SETTINGS} --json",
    "export": f"{SETTINGS} --json --output -o --overwrite",
    "serve": f"""{SETTINGS} --json --port --host --api-key --queue --library --folder --strict-names
        --separate-reasoning --allow-origin --allow-host""",
    "doctor": "--json",
    "clear-compile-cache": "",
    "install-launcher": "",
    "engine": "",
}
# Those of `doctor`, `serve` and the other tasks are read by their own tests.
KEYS = {
    "devices": "device dtype backend nodes isas",
    "plan MODEL": "model architecture peak_bytes fits download_bytes would_fit warnings",
    "run MODEL -p Hi --max-tokens 1": """text task load_s finish_reason prompt_tokens cached_tokens
        generated_tokens first_token_s prefill_tps decode_tps drafted_tokens accepted_tokens""",
    "bench MODEL --prefill 2 --decode 1": """prefill_tps decode_tps prefill_samples decode_samples
        read_gbps bytes_per_token load_s compile_s setup""",
    "quality MODEL --tokens 4": """kl top1 perplexity source_perplexity kl_error top1_error tokens
        layer_errors weight_errors role_errors""",
    "tune MODEL --budget 0.001": "runs best ties unsettled frontier outcome",
    "export MODEL -o model.gguf": "path size_bytes types notices",
    "trace MODEL --tokens 1": "token_s parts limit_gbps findings workers read_gbps expert_counts",
    "sweep MODEL --vary users=1 --prefill 1 --decode 1": "points outcome",
    "history": "runs",
    "profiles": "profiles",
    "profiles save p MODEL": "name machine settings notes",
}
ROUTES = """
    /v1/chat/completions /v1/completions /v1/embeddings /v1/models /v1/models/ID /health /metrics
    /v1/rerank /v1/responses /v1/messages /v1/messages/count_tokens
    /api/chat /api/generate /api/embed /api/show /api/tags /api/ps /api/version
"""


def undocumented(names):
    return set(names) - set(re.findall(r"[\w/-]+", " ".join(re.findall(r"`([^`\n]+)`", MANUAL))))


def test_commands_and_flags():
    found = {
        name: {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        for name, command in typer.main.get_command(app).commands.items()
    }
    flags = {name: {flag for flag in own if flag[0] == "-"} for name, own in found.items()}
    assert flags == {name: set(own.split()) for name, own in FLAGS.items()}
    assert not undocumented(set(flags).union(*flags.values()))


@pytest.mark.parametrize("command", KEYS)
def test_json_keys(report, tiny, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NUMADECK_DEVICE", "cpu")
    found = report(*(tiny if word == "MODEL" else word for word in command.split()))
    keys = set(KEYS[command].split())
    assert keys <= found.keys()
    assert not undocumented(keys)


def test_routes():
    options = ServerOptions()
    routes = build_app(Serving(options, Switchboard(Models(), options), Admission(0)), True).routes
    paths = [route.path.replace("{name:path}", "ID") for route in routes]
    assert sorted(paths) == sorted(ROUTES.split())
    assert not undocumented(paths)
