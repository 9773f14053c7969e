"""Their arithmetic and their surfaces. benchmarks/estimates.py holds them against `bench`."""

import json
import shutil
import tracemalloc

import pytest

from numadeck.errors import CancelledError
from numadeck.folders import user_folder
from numadeck.formats import FORMATS
from numadeck.monitor import Monitor
from numadeck.protocol import shapes
from numadeck.settings import Settings
from numadeck.tuning import probing
from tests.checkpoints.conftest import hub  # noqa: F401
from tests.cli.test_commands import cli, report  # noqa: F401
from tests.support.tiny_models import tiny_model
from tests.tuning.helpers import describe_a_machine

# ruff: noqa: F811 (the imported fixtures)


@pytest.fixture(autouse=True)
def _on_the_cpu(_own_home, monkeypatch):
    monkeypatch.setenv("NUMADECK_DEVICE", "cpu")


@pytest.mark.parametrize("backend", ["native", pytest.param("torch", marks=pytest.mark.slow)])
def test_the_machine_is_measured_once_in_every_format(monkeypatch, backend):
    monkeypatch.setattr(probing, "_ROUNDS", 1)
    settings, cancelled = Settings(backend=backend), Monitor()
    speeds = probing.machine_speeds(settings, Monitor())
    assert speeds.formats.keys() == FORMATS.keys()
    assert all(each.decode_s > 0 and each.prefill_s > 0 for each in speeds.formats.values())
    cancelled.cancel()
    assert probing.machine_speeds(settings, cancelled) == speeds
    [path] = (user_folder("cache") / "speeds").iterdir()
    path.write_text("{")
    with pytest.raises(CancelledError):
        probing.machine_speeds(settings, cancelled)


def test_measuring_the_machine_keeps_none_of_its_made_up_weights(monkeypatch):
    monkeypatch.setattr(probing, "_ROUNDS", 1)
    tracemalloc.start()
    try:
        probing.machine_speeds(Settings(device="cpu"), Monitor())
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 10e6 < peak


@pytest.mark.parametrize("shape", ["1b-dense", "30b-experts"])
def test_where_memory_alone_limits_the_estimate_is_its_bytes(report, shape):
    describe_a_machine(gbps=10)
    shallow, deep = (
        report("plan", f"random:{shape}", "--estimate", "--depth", n) for n in (0, 4096)
    )
    read = shallow["traffic"]["weight_bytes"]
    assert shallow["estimated_decode_tps"] == pytest.approx(1e10 / read, rel=0.01)
    cached = 4096 * 2 * 2 * {"1b-dense": 16 * 8 * 64, "30b-experts": 48 * 4 * 128}[shape]
    assert deep["estimated_decode_tps"] == pytest.approx(1e10 / (read + cached), rel=0.01)
    assert shallow["estimated_prefill_tps"] > deep["estimated_prefill_tps"]


def test_recommend_ranks_what_fits_and_is_fast_enough(report, hub, tmp_path, monkeypatch):
    describe_a_machine(gbps=10)
    smallest = shapes.bundled_shapes()[:3]  # Whether the others fit depends on the machine.
    monkeypatch.setattr(shapes, "bundled_shapes", lambda: smallest)
    shutil.copytree(tiny_model().path, tmp_path / "models/mine")
    shutil.copytree(tiny_model().path, odd := tmp_path / "models/odd")
    (odd / "config.json").write_text(json.dumps({"architectures": ["Odd"], "model_type": "odd"}))
    found = report("recommend", "--min-tps", 10, "--folder", tmp_path / "models")
    ranked = {each["model"]: each for each in found["models"]}
    assert list(ranked) == ["random:1b-dense", "random:small", str(tmp_path / "models/mine")]
    # 1.24 billion weights at 10 GB/s: 7.6 tokens a second in 8 bits, and 11 in 5.
    assert (ranked["random:1b-dense"]["quant"], ranked["random:small"]["quant"]) == ("q5_k", "auto")
    reasons = {each["model"]: each["reason"] for each in found["left_out"]}
    assert "Odd" in reasons[str(odd)]
    assert reasons.keys() == {str(odd), "random:8b-dense"}


def test_the_hub_is_searched_and_its_models_rated_from_their_headers(cli, report, hub, monkeypatch):
    describe_a_machine()
    for name in ("owner/tiny-one", "owner/other"):
        shutil.copytree(tiny_model().path, hub.root / name)
    [found] = report("recommend", "--search", "tiny")["models"]
    assert (found["model"], found["fits"]) == ("owner/tiny-one", True)
    assert not list(hub.cache.rglob("*.safetensors"))
    hub.shutdown()
    hub.server_close()
    assert "may be offline" in cli("recommend", "--search", "tiny").err
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = cli("recommend", "--search", "tiny")
    assert (done.status, "keeps this machine offline" in done.err) == (1, True)
