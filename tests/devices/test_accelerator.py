import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from numadeck import accelerator
from numadeck.errors import DeviceError, SettingsError, StorageError
from numadeck.hardware import device_memory, device_report

RANK_SCRIPT = """
import json, sys
import torch.distributed as distributed
from numadeck import accelerator
from numadeck.hardware.target import target_for_rank
from tests.devices.hardware import AMPERE, ASCEND, FakeProbe

distributed.init_process_group("gloo", sys.argv[2], rank=int(sys.argv[1]), world_size=2)
print(json.dumps([
    target_for_rank(None, FakeProbe(cuda=[AMPERE] * 2)).name,
    target_for_rank(None, FakeProbe(cuda=[AMPERE])).name,
    target_for_rank("npu", FakeProbe(cuda=[AMPERE], npu=[ASCEND] * 4)).name,
    target_for_rank(0, FakeProbe(cuda=[AMPERE] * 2)).name,
    accelerator.select_device("cpu"),
]))
distributed.barrier()
distributed.destroy_process_group()
"""


def test_two_gloo_processes_select_by_rank(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", RANK_SCRIPT, str(rank), (tmp_path / "store").as_uri()],
            cwd=Path(__file__).parents[2],
            env=os.environ | loopback,
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=180)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [json.loads(output.splitlines()[-1]) for output in outputs] == [
        ["cuda:0", "cuda:0", "npu:0", "cuda:0", "cpu"],
        ["cuda:1", "cuda:0", "npu:1", "cuda:0", "cpu"],
    ]


def test_the_cpu_describes_itself():
    cpu = torch.device("cpu")
    assert accelerator.device_count(cpu) == 1
    assert accelerator.device_count("cuda") == torch.cuda.device_count()
    properties = accelerator.properties(cpu)
    assert properties["name"] == accelerator.device_name(cpu) != ""
    assert properties["total_memory"] == os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert accelerator.capability(cpu) is None
    assert accelerator.can_access_peer(cpu, " CPU ")
    assert 0 <= accelerator.utilization(cpu) <= 100
    accelerator.synchronize(cpu)
    assert accelerator.to_device(torch.nn.Linear(2, 2), cpu).weight.device == cpu


@pytest.mark.parametrize(
    "figure",
    ["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"],
)
def test_figures_that_the_cpu_lacks_are_none(figure):
    assert getattr(accelerator, figure)("cpu") is None


@pytest.mark.parametrize(
    ("feature", "action"),
    [
        ("streams", accelerator.new_stream),
        ("streams", accelerator.current_stream),
        ("events", accelerator.new_event),
        ("snapshot", accelerator.memory_snapshot),
        ("reset_peak", device_report.reset_peak),
        ("free_cache", device_report.free_cache),
        ("memory_cap", lambda device: device_report.set_memory_cap(device, 0.5)),
    ],
)
def test_actions_that_the_cpu_lacks_say_why(feature, action):
    with pytest.raises(DeviceError, match=accelerator.lacks("cpu")[feature]):
        action("cpu")


def test_the_cpu_has_no_statistics():
    assert accelerator.memory_stats("cpu") is None
    assert accelerator.lacks("cpu")["statistics"] in accelerator.memory_summary("cpu")


@pytest.mark.parametrize("fraction", [0, -1, 1.5, float("nan")])
def test_a_bad_memory_fraction_is_refused(fraction):
    with pytest.raises(SettingsError):
        accelerator.set_memory_fraction(fraction, "cpu")


def test_seeds_and_states_repeat_random_numbers():
    expected = torch.rand(3, generator=torch.Generator().manual_seed(7))
    for seed in (lambda: accelerator.manual_seed(7, "cpu"), lambda: accelerator.manual_seed_all(7)):
        seed()
        state, states = accelerator.get_rng_state("cpu"), accelerator.get_rng_state_all()
        assert torch.equal(torch.rand(3), expected)
        accelerator.set_rng_state(state, "cpu")
        assert torch.equal(torch.rand(3), expected)
        accelerator.set_rng_state_all(states)
        assert torch.equal(torch.rand(3), expected)
    assert accelerator.seed("cpu") == torch.initial_seed() != 7
    assert accelerator.seed_all() == torch.initial_seed()


def test_autocast_narrows_products():
    values = torch.ones(2, 2)
    with accelerator.autocast("cpu"):
        assert (values @ values).dtype == torch.bfloat16
        with accelerator.autocast("cpu", enabled=False):
            assert (values @ values).dtype == torch.float32
    with accelerator.autocast("cpu", torch.float16):
        assert (values @ values).dtype == torch.float16


def test_a_snapshot_is_saved_whole_or_not_at_all(tmp_path, monkeypatch):
    segments = [{"device": 0, "total_size": 2 << 20, "blocks": []}]
    monkeypatch.setattr(device_memory, "memory_snapshot", lambda device: segments)
    for name, load in (("a.json", json.loads), ("a.pickle", pickle.loads)):
        device_report.save_snapshot("cuda:0", tmp_path / name)
        assert load((tmp_path / name).read_bytes())["segments"] == segments
    (tmp_path / "folder").mkdir()
    with pytest.raises(StorageError, match="folder"):
        device_report.save_snapshot("cuda:0", tmp_path / "folder")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.json", "a.pickle", "folder"]
