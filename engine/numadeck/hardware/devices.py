"""Choosing the device, dtype and backend, with the reason for each choice."""

import importlib.util
import os
import re
import shutil
import sysconfig
from contextlib import suppress
from pathlib import Path
from typing import cast

import msgspec
from msgspec.structs import replace

from numadeck.errors import DeviceError, SettingsError
from numadeck.formats import FORMATS, PLAIN_FORMATS, Dtype
from numadeck.hardware.abilities import ABILITIES, Abilities
from numadeck.hardware.probe import ACCELERATOR_KINDS, DeviceFacts, DeviceKind, Probe
from numadeck.settings import BackendName, Settings
from numadeck.settings.parser import parse_settings
from numadeck.settings.readers import SWITCH_WORDS, is_unset, word

_DTYPES: dict[str, Dtype] = {
    spelling: name for name in PLAIN_FORMATS for spelling in (name, *FORMATS[name].aliases)
}
_DEVICE = re.compile(r"(cuda|npu|mps|cpu)(?:\s*:\s*([0-9]{1,6}))?")


class ResolvedDevice(msgspec.Struct, frozen=True):
    """Where and how a model runs. Each reason is a phrase to show beside its choice."""

    name: str = "cpu"  # As torch spells it: "cpu", "mps", "cuda:0", "npu:1".
    kind: DeviceKind = "cpu"
    index: int = 0
    dtype: Dtype = "fp32"
    backend: BackendName = "native"
    label: str = "CPU"
    device_reason: str = ""
    dtype_reason: str = ""
    backend_reason: str = ""
    # An accelerator's own memory; None on the CPU, whose memory the topology describes.
    total_bytes: int | None = None
    free_bytes: int | None = None  # Now, and within `cap_bytes`.
    cap_bytes: int | None = None  # The share that `Settings.memory_fraction` allows.
    is_unified: bool = False  # Its memory is the host's.
    has_kernels: bool = False  # Whether the Triton kernels are to run.
    kernels_reason: str = ""
    others: tuple["ResolvedDevice", ...] = ()  # Further GPUs, which take the later layers.

    @property
    def each(self) -> tuple["ResolvedDevice", ...]:
        return (self, *self.others)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.each)

    @property
    def abilities(self) -> Abilities:
        return ABILITIES[self.backend]


HOST = ResolvedDevice()  # The native backend, beside a GPU.


class DeviceChoice(msgspec.Struct, frozen=True):
    kind: DeviceKind
    index: int
    facts: DeviceFacts
    reason: str

    @property
    def name(self) -> str:
        return device_name(self.kind, self.index)


def device_name(kind: DeviceKind, index: int) -> str:
    return f"{kind}:{index}" if kind in ("cuda", "npu") else kind


def device_label(kind: DeviceKind, index: int, facts: DeviceFacts) -> str:
    return f"{device_name(kind, index).upper().replace(':', ' ')} ({facts.model})"


def parse_device(text: str) -> tuple[DeviceKind, int | None] | None:
    """The kind and index in a device's name, or None for auto."""
    cleaned = text.strip().lower()
    if cleaned in ("", "auto"):
        return None
    if not (match := _DEVICE.fullmatch(cleaned)):
        raise SettingsError(
            f"{text!r} is not a device.", "Use auto, cpu, cuda, cuda:N, npu, npu:N or mps."
        )
    return cast(DeviceKind, match[1]), None if match[2] is None else int(match[2])


def parse_dtype(text: str) -> Dtype | None:
    """The dtype that any of its spellings names, or None for auto."""
    cleaned = text.strip().lower()
    if cleaned in ("", "auto"):
        return None
    if cleaned not in _DTYPES:
        raise SettingsError(f"{text!r} is not a dtype.", f"Use auto, {', '.join(_DTYPES)}.")
    return _DTYPES[cleaned]


def explicit_or_environment(explicit: str, variable: str) -> tuple[str, str]:
    """The text that decides a setting, and where it came from."""
    if explicit.strip().lower() in ("", "auto"):
        return os.environ.get(variable, ""), f"set by {variable}"
    return explicit, "chosen explicitly"


def choose_device(
    asked: str = "auto", probe: Probe | None = None, *, native: bool = False
) -> DeviceChoice:
    """The explicit device, else `NUMADECK_DEVICE`, else the best one present.

    Of a list, the first.
    """
    probe = probe or Probe()
    if named := _named_devices(asked, probe):
        return named[0]
    if native:
        return DeviceChoice("cpu", 0, probe.survey("cpu").devices[0], "the native backend needs it")
    unusable = []
    for kind in ACCELERATOR_KINDS:
        if probe.rule_out(kind) is None:
            survey = probe.survey(kind)
            if survey.usable:
                return _require(kind, None, "the first accelerator found", probe)
            unusable.append(f"{kind.upper()} is unusable: {survey.why_unusable}")
    reason = "; ".join(unusable) or "no accelerator was found"
    return DeviceChoice("cpu", 0, probe.survey("cpu").devices[0], reason)


def resolve_device(settings: Settings, probe: Probe | None = None) -> ResolvedDevice:
    """Settle `device`, `dtype` and `backend`. An absent device is a `DeviceError`."""
    probe = probe or Probe()
    choices = _named_devices(settings.device, probe)
    choices = choices or [choose_device(settings.device, probe, native=_needs_cpu(settings))]
    found = [_resolve(choice, settings, probe) for choice in choices]
    # Their layers pass values to each other, so all do as the least able.
    least = min(found, key=lambda each: (each.has_kernels, each.dtype == "bf16"))
    shared = ("dtype", "dtype_reason", "has_kernels", "kernels_reason")
    first, *others = (replace(e, **{key: getattr(least, key) for key in shared}) for e in found)
    return replace(first, others=tuple(others))


def with_other_gpus(
    device: ResolvedDevice, settings: Settings, probe: Probe | None = None
) -> ResolvedDevice:
    """Auto's device with the like of it. Apart, because asking for their memory starts them."""
    probe, others = probe or Probe(), []
    if device.kind not in ("cuda", "npu") or _named_devices(settings.device, probe):
        return device
    for index in (each for each in probe.survey(device.kind).usable if each != device.index):
        with suppress(DeviceError):
            choice = _require(device.kind, index, "the first one is too small", probe)
            others.append(_resolve(choice, settings, probe))
    own = device.dtype, device.has_kernels, False
    alike = (each for each in others if (each.dtype, each.has_kernels, each.is_unified) == own)
    return replace(device, others=tuple(alike))


def _named_devices(asked: str, probe: Probe) -> list[DeviceChoice]:
    """Empty for auto."""
    text, origin = explicit_or_environment(asked, "NUMADECK_DEVICE")
    try:
        named = [parse_device(each) for each in text.split(",")]
        if len(named) > 1:
            parse_settings({"device": text})
    except SettingsError as error:
        raise SettingsError(
            f"{error.cause[:-1]} ({origin}).", error.remedy, setting="device"
        ) from None
    return [_require(*each, origin, probe) for each in named if each]


def _resolve(choice: DeviceChoice, settings: Settings, probe: Probe) -> ResolvedDevice:
    backend, backend_reason = _choose_backend(settings, choice)
    dtype, dtype_reason = _choose_dtype(settings.dtype, choice)
    obstacle = _obstacle_to_kernels(settings, choice)
    if not ABILITIES[backend].takes("dtype") and dtype != "fp32":
        dtype_reason += "; only torch uses it, the native backend computes in fp32"
    total = free = cap = None
    if choice.kind != "cpu":
        total = choice.facts.total_bytes
        cap = int(total * (settings.memory_fraction or 1.0))
        free = min(cap, _free_bytes(choice, probe))
    return ResolvedDevice(
        name=choice.name,
        kind=choice.kind,
        index=choice.index,
        dtype=dtype,
        backend=backend,
        label=device_label(choice.kind, choice.index, choice.facts),
        device_reason=choice.reason,
        dtype_reason=dtype_reason,
        backend_reason=backend_reason,
        total_bytes=total,
        free_bytes=free,
        cap_bytes=cap,
        is_unified=choice.kind == "mps" or _shares_host_memory(choice, probe),
        has_kernels=not obstacle,
        kernels_reason=obstacle or "Triton is installed",
    )


def _shares_host_memory(choice: DeviceChoice, probe: Probe) -> bool:
    facts = choice.facts
    if not facts.is_integrated:
        return False
    return not facts.is_rocm or facts.total_bytes <= probe.survey("cpu").devices[0].total_bytes


def has_python_headers() -> bool:
    return Path(sysconfig.get_path("include"), "Python.h").exists()


def _obstacle_to_kernels(settings: Settings, choice: DeviceChoice) -> str:
    if not settings.kernels:
        return "turned off"
    if choice.kind != "cuda" or choice.facts.is_rocm or (choice.facts.capability or ()) < (8, 0):
        return "they need an NVIDIA GPU from Ampere on"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    # It builds a small module to launch them with.
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "Triton needs a C compiler; install gcc"
    if not has_python_headers():
        return "Triton needs Python's headers; install its development package"
    text, _ = explicit_or_environment(settings.compile, "NUMADECK_COMPILE")
    is_compiled = not is_unset(text) and SWITCH_WORDS.get(word(text)) != "off"
    return "compile takes their place" if is_compiled else ""


def default_dtype(choice: DeviceChoice) -> tuple[Dtype, str]:
    if choice.kind == "cpu":
        return "fp32", "the CPU default"
    if choice.kind != "cuda":
        return "fp16", f"the {choice.kind.upper()} default"
    if choice.facts.supports_bf16:
        return "bf16", "this GPU supports bf16"
    return "fp16", "this GPU lacks bf16"


def _require(kind: DeviceKind, index: int | None, origin: str, probe: Probe) -> DeviceChoice:
    """Without an index, the first usable device of this kind."""
    survey = probe.survey(kind)
    if not survey.usable:
        raise DeviceError(
            f"Device {kind} ({origin}) is not available: {survey.why_unusable}.",
            "Install what is missing, or choose the device cpu.",
            setting="device",
        )
    index = survey.usable[0] if index is None else index
    if index >= len(survey.devices):
        names = ", ".join(device_name(kind, present) for present in range(len(survey.devices)))
        raise DeviceError(
            f"Device {kind}:{index} ({origin}) does not exist.",
            f"This machine has {names}.",
            setting="device",
        )
    facts = survey.devices[index]
    if facts.problem:
        raise DeviceError(
            f"Device {kind}:{index} ({origin}) cannot be used: {facts.problem}.",
            f"Choose {device_name(kind, survey.usable[0])}, or install a torch built for it.",
            setting="device",
        )
    return DeviceChoice(kind, index, facts, origin)


def _free_bytes(choice: DeviceChoice, probe: Probe) -> int:
    """Asking starts the device, which fails when others have filled or locked it."""
    try:
        return probe.free_bytes(choice.kind, choice.index)
    except RuntimeError as error:
        why = str(error).strip().partition("\n")[0]
        raise DeviceError(
            f"Device {choice.name} ({choice.reason}) did not start: {why}.",
            "End the other programs that use it, or choose the device cpu.",
            setting="device",
        ) from error


def _needs_cpu(settings: Settings) -> bool:
    return settings.backend != "auto" and not ABILITIES[settings.backend].accelerates


def _choose_backend(settings: Settings, choice: DeviceChoice) -> tuple[BackendName, str]:
    if _needs_cpu(settings) and choice.kind != "cpu":
        raise SettingsError(
            f"The {settings.backend} backend runs only on the CPU, "
            f"not on {choice.name} ({choice.reason}).",
            "Choose the backend torch or the device cpu.",
            setting="backend",
        )
    if settings.backend != "auto":
        return settings.backend, "chosen explicitly"
    if choice.kind == "cpu":
        return "native", "the CPU default"
    return "torch", f"only torch runs on {choice.kind.upper()}"


def _choose_dtype(asked: str, choice: DeviceChoice) -> tuple[Dtype, str]:
    text, origin = explicit_or_environment(asked, "NUMADECK_DTYPE")
    try:
        dtype = parse_dtype(text)
    except SettingsError as error:
        raise SettingsError(
            f"{error.cause[:-1]} ({origin}).", error.remedy, setting="dtype"
        ) from None
    if dtype == "bf16" and choice.kind in ("npu", "mps") and not choice.facts.supports_bf16:
        raise DeviceError(
            f"{choice.name} cannot compute in bf16 ({origin}).",
            "Use fp16 or fp32.",
            setting="dtype",
        )
    return (dtype, origin) if dtype else default_dtype(choice)
