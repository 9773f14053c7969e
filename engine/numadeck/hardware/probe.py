"""Finding accelerators: a cheap look first, and torch only when that is promising."""

import importlib
import importlib.util
import os
import platform
import sys
from pathlib import Path
from typing import Any, Literal

import msgspec
import psutil

from numadeck.hardware.gpu_kernels import missing_kernels
from numadeck.hardware.memo import memoized
from numadeck.hardware.topology import cpu_model

DeviceKind = Literal["cuda", "npu", "mps", "cpu"]
ACCELERATOR_KINDS: tuple[DeviceKind, ...] = ("cuda", "npu", "mps")  # In order of preference.

_GPU_DRIVER_FILES = (
    "/dev/nvidiactl",
    "/proc/driver/nvidia",
    "/dev/nvgpu",  # Jetson
    "/dev/dxg",  # WSL
    "/dev/kfd",  # ROCm, which torch also calls "cuda"
)
_WHOLE_HOST = 0.9  # A GPU with this share of the host's memory has no quota of its own.
_NO_GPU_DRIVER = "no GPU driver is loaded"
_NO_TORCH_NPU = "the torch_npu package is not installed"
_NO_APPLE_SILICON = "this is not a Mac with Apple silicon"


class DeviceFacts(msgspec.Struct, frozen=True):
    """What never changes about one device."""

    model: str
    total_bytes: int
    capability: tuple[int, int] | None = None
    supports_bf16: bool = False
    problem: str = ""  # Why torch sees this device but cannot run on it.
    is_rocm: bool = False
    is_integrated: bool = False  # A GPU without memory chips of its own: Jetson, GB10, an APU.


class Survey(msgspec.Struct, frozen=True):
    """The devices of one kind, by index, or why there are none."""

    devices: tuple[DeviceFacts, ...] = ()
    problem: str = ""

    @property
    def usable(self) -> list[int]:
        return [index for index, facts in enumerate(self.devices) if not facts.problem]

    @property
    def why_unusable(self) -> str:
        return self.devices[0].problem if self.devices else self.problem


class Probe:
    """Looks at this machine. Replace it to resolve for hardware that is not here."""

    def rule_out(self, kind: DeviceKind) -> str | None:
        """Why there can be no such device, as far as shows without importing torch."""
        if kind == "cuda" and not _has_gpu_driver():
            return _NO_GPU_DRIVER
        if kind == "npu" and importlib.util.find_spec("torch_npu") is None:
            return _NO_TORCH_NPU
        if kind == "mps" and (sys.platform, platform.machine()) != ("darwin", "arm64"):
            return _NO_APPLE_SILICON
        return None

    def survey(self, kind: DeviceKind) -> Survey:
        """The devices that torch can use."""
        return _survey(kind)

    def free_bytes(self, kind: DeviceKind, index: int) -> int:
        """What this process could still allocate on an accelerator, its own cache included."""
        module = torch_module(kind)
        if kind == "mps":
            total, free = module.recommended_max_memory(), psutil.virtual_memory().available
            reserved, used = module.driver_allocated_memory(), module.current_allocated_memory()
        else:
            facts = self.survey(kind).devices[index]
            total, free = facts.total_bytes, module.mem_get_info(index)[0]
            reserved, used = module.memory_reserved(index), module.memory_allocated(index)
            if facts.is_integrated:
                free = _free_of_shared(facts, free)
        return max(0, int(min(free + reserved, total) - used))

    def peer_access(self, kind: DeviceKind, index: int, peer: int) -> bool:
        """Whether one device reads another's memory directly."""
        return index == peer or bool(torch_module(kind).can_device_access_peer(index, peer))


def enable_mps_fallback() -> None:
    """Let operations that Metal lacks run on the CPU. torch reads this once, as it is imported."""
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")


# Here, because reading a pickled checkpoint imports torch before any device is resolved.
enable_mps_fallback()


def import_torch() -> Any:
    return importlib.import_module("torch")


def torch_module(kind: DeviceKind) -> Any:
    """`torch.cuda`, `torch.npu`, `torch.mps` or `torch.cpu`."""
    torch = import_torch()
    if kind == "npu":
        importlib.import_module("torch_npu")  # Registers the device type.
    return getattr(torch, kind)


@memoized
def _has_gpu_driver() -> bool:
    return any(Path(path).exists() for path in _GPU_DRIVER_FILES)


@memoized
def _survey(kind: DeviceKind) -> Survey:
    if kind == "cpu":
        return Survey((DeviceFacts(cpu_model(), psutil.virtual_memory().total, None, True),))
    try:
        return {"cuda": _survey_cuda, "npu": _survey_npu, "mps": _survey_mps}[kind]()
    except Exception as error:  # torch's start-up checks raise types of their own.
        why = str(error).strip().partition("\n")[0]
        return Survey(problem=f"its runtime failed to start ({why})")


def _survey_cuda() -> Survey:
    torch = import_torch()
    problems = []
    if not torch.backends.cuda.is_built():
        problems.append(f"torch {torch.__version__} was built without CUDA (CPU-only)")
    elif torch.cuda.is_available():
        found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return Survey(tuple(_gpu_facts(gpu, torch) for gpu in found))
    if not _has_gpu_driver():
        problems.append(_NO_GPU_DRIVER)
    if not problems and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        problems.append(f"torch finds no GPU with CUDA_VISIBLE_DEVICES={visible!r}")
    fallback = "torch finds no GPU; the driver may be too old for this torch"
    return Survey(problem=", and ".join(problems) or fallback)


def _gpu_facts(gpu: Any, torch: Any) -> DeviceFacts:
    return DeviceFacts(
        gpu.name,
        gpu.total_memory,
        (gpu.major, gpu.minor),
        supports_bf16=gpu.major >= 8,  # Before Ampere, torch only emulates it.
        problem=missing_kernels(gpu, torch),
        is_rocm=bool(torch.version.hip),
        is_integrated=bool(getattr(gpu, "is_integrated", False)),
    )


def _free_of_shared(facts: DeviceFacts, reported: int) -> int:
    """What is free for a GPU that lives in the host's memory, given its driver's figure."""
    host = psutil.virtual_memory()
    if facts.is_rocm and facts.total_bytes > host.total:
        return reported  # Set aside by the firmware, so the host has no part in it.
    if facts.is_rocm and facts.total_bytes < _WHOLE_HOST * host.total:
        return min(reported, host.available)  # The driver counts only what is left of its quota.
    return host.available  # The driver counts page cache as used.


def _survey_npu() -> Survey:
    if importlib.util.find_spec("torch_npu") is None:
        return Survey(problem=_NO_TORCH_NPU)
    npu = torch_module("npu")
    if not npu.is_available():
        return Survey(problem="torch_npu finds no device; the Ascend driver may be missing")
    found = map(npu.get_device_properties, range(npu.device_count()))
    bf16 = bool(npu.is_bf16_supported())
    return Survey(tuple(DeviceFacts(card.name, card.total_memory, None, bf16) for card in found))


def _survey_mps() -> Survey:
    if platform.system() != "Darwin":
        return Survey(problem=_NO_APPLE_SILICON)
    torch = import_torch()
    mps = torch.backends.mps
    if not mps.is_built():
        return Survey(problem=f"torch {torch.__version__} was built without MPS")
    if not mps.is_available():
        return Survey(problem="this macOS is too old for torch's Metal support")
    total = torch.mps.recommended_max_memory()
    return Survey((DeviceFacts(mps.get_name(), total, None, mps.is_macos_or_newer(14, 0)),))
