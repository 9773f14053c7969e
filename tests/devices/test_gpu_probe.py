"""The real probe and the real transformers, on a torch whose GPUs are stand-ins."""

import json
from types import SimpleNamespace

import msgspec
import psutil
import pytest
import torch

from numadeck import accelerator
from numadeck.cli.devices import devices
from numadeck.errors import DeviceError
from numadeck.hardware.device_report import describe_devices
from numadeck.hardware.devices import resolve_device
from numadeck.hardware.probe import Probe
from numadeck.hardware.target import target_for_rank
from numadeck.monitor import Monitor
from numadeck.settings import Settings
from tests.devices.hardware import AMPERE, APPLE, ASCEND, GIB, FakeProbe

CUDA_12_6 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"
CUDA_13 = "sm_75 sm_80 sm_90a sm_120 compute_120"
ROCM = "gfx90a:xnack- gfx942 gfx1100 gfx1151"


@pytest.fixture
def install(monkeypatch):
    """Gives torch a build's targets and GPUs, each "8.7" or "gfx942". Sizes are in GiB."""

    def install(targets, *models, total=8, free=1, integrated=False):
        def properties(index=0):
            model = models[index]
            major, minor = (11, 0) if "gfx" in model else map(int, model.split("."))
            sizes = {"total_memory": total * GIB, "is_integrated": int(integrated)}
            return SimpleNamespace(name="GPU", major=major, minor=minor, gcnArchName=model, **sizes)

        is_rocm = "gfx" in models[0]
        monkeypatch.setattr(torch.version, "hip", "7.2" if is_rocm else None)
        monkeypatch.setattr(torch.version, "cuda", None if is_rocm else "13.0")
        for name, function in {
            "is_available": lambda: True,
            "device_count": lambda: len(models),
            "current_device": lambda: 0,
            "get_device_properties": properties,
            "get_arch_list": targets.split,
            "mem_get_info": lambda index: (free * GIB, total * GIB),
            "memory_reserved": lambda index: 3 * GIB,
            "memory_allocated": lambda index: 2 * GIB,
            "get_rng_state": lambda name: torch.zeros(1),
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)

    monkeypatch.setenv("NUMADECK_CACHE", "0")
    monkeypatch.setattr(
        Probe, "rule_out", lambda _, kind: "absent" if kind in ("npu", "mps") else None
    )
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    return install


def resolve(**settings):
    return resolve_device(Settings(**settings))


def give_host(monkeypatch, total, available):
    memory = psutil.virtual_memory()._replace(total=total * GIB, available=available * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)


@pytest.mark.parametrize(
    ("targets", "model"),
    [
        (CUDA_12_6, "8.7"),
        (CUDA_12_6, "12.0"),
        (CUDA_12_6, "7.2"),
        (CUDA_13, "6.1"),
        (CUDA_13, "10.0"),
        ("sm_75 sm_86", "8.0"),
        ("sm_90a compute_90a", "12.0"),
        (ROCM, "gfx1103"),
        ("gfx10-3-generic", "gfx1010"),
    ],
)
def test_a_gpu_without_kernels_is_passed_over_or_refused(install, targets, model):
    install(targets, model)
    device = resolve()
    assert device.name == "cpu"
    assert model in device.device_reason
    assert model in describe_devices().absent["cuda"]
    with pytest.raises(DeviceError, match=model):
        resolve(device="cuda")


@pytest.mark.parametrize(
    ("targets", "model"),
    [
        (CUDA_12_6, "8.9"),
        (CUDA_13, "9.0"),
        (CUDA_13, "12.1"),
        (CUDA_13, "13.0"),  # The driver compiles compute_120 for it.
        ("sm_87", "8.7"),
        ("sm_100f", "10.3"),
        ("", "8.0"),
        (ROCM, "gfx90a:sramecc+:xnack-"),
        ("gfx11-generic", "gfx1103"),
        ("gfx942 amdgcnspirv", "gfx1103"),
    ],
)
def test_a_gpu_with_kernels_is_chosen(install, targets, model):
    install(targets, model)
    assert resolve().name == "cuda:0"


def test_a_torch_without_its_own_rule_is_held_to_the_major_version(install, monkeypatch):
    monkeypatch.delattr(torch.cuda, "_code_compatible_with_device")
    install(CUDA_12_6, "12.0", "8.9")
    assert Probe().survey("cuda").usable == [1]


def test_a_usable_gpu_serves_beside_an_unusable_one(install):
    install(CUDA_13, "6.1", "7.5")
    assert [card.name for card in describe_devices().cards] == ["cuda:1", "cpu"]
    assert resolve().name == resolve(device="cuda").name == "cuda:1"
    with pytest.raises(DeviceError, match=r"cuda:0.*7\.5.*6\.1"):
        resolve(device="cuda:0")
    assert target_for_rank(None, Probe()).name == "cuda:1"
    assert list(accelerator.get_rng_state_all()) == ["cpu", "cuda:1"]


def test_a_gpu_that_others_have_filled_is_explained(install, monkeypatch):
    def refuse(index):
        raise RuntimeError("CUDA error: out of memory\nFor debugging consider passing...")

    install(CUDA_13, "8.0")
    monkeypatch.setattr(torch.cuda, "mem_get_info", refuse)
    with pytest.raises(DeviceError, match=r"cuda:0.*out of memory.*device cpu"):
        resolve()


def test_a_failure_of_torchs_start_up_checks_leaves_the_cpu(install, monkeypatch):
    def refuse(index):
        raise torch.cuda.DeferredCudaCallError("CUDA call failed lazily\n\nA long traceback")

    install(CUDA_13, "8.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", refuse)
    assert resolve().device_reason.endswith("(CUDA call failed lazily)")


@pytest.mark.parametrize(
    ("model", "integrated", "total", "free", "host", "expected"),
    [
        pytest.param("12.0", False, 24, 5, (120, 100), 6, id="own memory"),
        pytest.param("12.1", True, 120, 5, (120, 100), 101, id="page cache"),
        pytest.param("12.1", True, 45, 5, (120, 100), 43, id="a share of the host's"),
        pytest.param("gfx942", True, 120, 5, (120, 100), 101, id="APU with all of the host's"),
        pytest.param("gfx1151", True, 60, 20, (120, 100), 21, id="APU short of its share"),
        pytest.param("gfx1151", True, 60, 50, (120, 10), 11, id="APU on a full host"),
        pytest.param("gfx1151", True, 96, 90, (30, 20), 91, id="APU with memory set aside"),
    ],
)
def test_free_memory(install, monkeypatch, model, integrated, total, free, host, expected):
    """This process has allocated 2 GiB, and torch caches 1 more."""
    targets = ROCM if "gfx" in model else CUDA_13
    install(targets, model, total=total, free=free, integrated=integrated)
    give_host(monkeypatch, *host)
    assert resolve().free_bytes == expected * GIB


@pytest.mark.parametrize(("available", "expected"), [(4, 5), (30, 20)])
def test_apples_gpu_gets_no_more_than_other_programs_leave(monkeypatch, available, expected):
    give_host(monkeypatch, 32, available)
    sizes = {"recommended_max": 22, "driver_allocated": 3, "current_allocated": 2}
    for name, size in sizes.items():
        monkeypatch.setattr(torch.mps, f"{name}_memory", lambda size=size: size * GIB)
    assert Probe().free_bytes("mps", 0) == expected * GIB


@pytest.fixture
def paste(monkeypatch, tmp_path):
    """Builds transformers' `TrainingArguments`, which checks its values against torch's GPU."""
    from transformers import training_args

    monkeypatch.setattr(training_args.TrainingArguments, "_setup_devices", torch.device("cpu"))
    monkeypatch.setattr(training_args, "enable_tf32", lambda enable: None)  # Outlasts a test.
    for name in ("is_torch_tf32_available", "is_torch_bf16_gpu_available"):
        monkeypatch.setattr(training_args, name, getattr(training_args, name).__wrapped__)
    return lambda settings: training_args.TrainingArguments(
        tmp_path, **msgspec.to_builtins(settings)
    )


@pytest.mark.parametrize(
    ("targets", "model", "precision"),
    [(CUDA_13, "8.0", "bf16 tf32"), (CUDA_13, "7.5", "fp16"), (ROCM, "gfx942", "bf16")],
)
def test_a_gpus_training_settings_paste(paste, install, targets, model, precision):
    install(targets, model)
    arguments = paste(describe_devices().cards[0].training)
    assert [on for on in ("bf16", "fp16", "tf32") if getattr(arguments, on)] == precision.split()


def test_other_devices_training_settings_paste(paste):
    cards = describe_devices(FakeProbe(npu=[ASCEND], mps=[APPLE])).cards
    assert [paste(card.training).fp16 for card in cards] == [True, False, False]


def test_the_json_keeps_use_mps_device_unless_transformers_refuses_it(paste, monkeypatch, capsys):
    def printed():
        devices(Settings(device="cpu"), Monitor(), as_json=True)
        return [card["training"] for card in json.loads(capsys.readouterr().out)["cards"]]

    report = describe_devices(FakeProbe(cuda=[AMPERE], mps=[APPLE]))
    monkeypatch.setattr("numadeck.service.machine.describe_devices", lambda *_: report)
    assert paste(printed()[1]).optim == "adamw_torch"
    monkeypatch.setattr("importlib.metadata.version", lambda package: "4.57.1")
    assert [settings["use_mps_device"] for settings in printed()] == [False, True, False]
