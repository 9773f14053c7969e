"""What the device panel shows and does, as plain values that can cross the engine's pipe."""

import importlib.metadata
import pickle
import platform
import sys
from pathlib import Path

import msgspec

from numadeck.errors import StorageError
from numadeck.hardware import device_memory
from numadeck.hardware.accelerator import utilization
from numadeck.hardware.devices import DeviceChoice, default_dtype, device_label
from numadeck.hardware.probe import ACCELERATOR_KINDS, DeviceKind, Probe, Survey
from numadeck.hardware.target import LACKS, target
from numadeck.settings import Dtype


class TrainingSettings(msgspec.Struct, frozen=True):
    """Safe values for one device, named as in transformers' `TrainingArguments`."""

    bf16: bool = False
    fp16: bool = False
    tf32: bool = False
    dataloader_pin_memory: bool = False
    optim: str = "adamw_torch"


class DeviceCard(msgspec.Struct, frozen=True):
    name: str
    kind: DeviceKind
    label: str
    total_bytes: int
    capability: str | None
    default_dtype: Dtype
    training: TrainingSettings
    lacks: dict[str, str]  # A `target.Feature`, and why the device does not have it.


class DeviceReport(msgspec.Struct, frozen=True):
    cards: tuple[DeviceCard, ...]  # In Auto's order of preference, so the CPU is last.
    absent: dict[str, str]  # A kind of device, and why there is none.
    peer_names: tuple[str, ...]
    peer_access: tuple[tuple[bool, ...], ...]  # Whether the row's device reads the column's.
    runtime: dict[str, str]


class DeviceSample(msgspec.Struct, frozen=True):
    name: str
    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int | None
    total_bytes: int
    utilization: float | None  # Percent.


def describe_devices(probe: Probe | None = None) -> DeviceReport:
    """Every device. Imports torch only if the cheap probe suspects an accelerator."""
    probe = probe or Probe()
    choices: list[DeviceChoice] = []
    absent: dict[str, str] = {}
    for kind in (*ACCELERATOR_KINDS, "cpu"):
        problem = probe.rule_out(kind)
        survey = Survey(problem=problem) if problem else probe.survey(kind)
        choices += [DeviceChoice(kind, at, survey.devices[at], "") for at in survey.usable]
        if not survey.usable:
            absent[kind] = survey.why_unusable
    peers = [choice for choice in choices if choice.kind in ("cuda", "npu")]
    access = tuple(
        tuple(a.kind == b.kind and probe.peer_access(a.kind, a.index, b.index) for b in peers)
        for a in peers
    )
    names = tuple(peer.name for peer in peers)
    return DeviceReport(tuple(map(_card, choices)), absent, names, access, _runtime())


def sample_device(name: str) -> DeviceSample | None:
    """An accelerator's memory and load now; None for the CPU. Safe from any thread."""
    choice = target(name)
    allocated, reserved = device_memory.memory_allocated(name), device_memory.memory_reserved(name)
    if allocated is None or reserved is None:
        return None
    peak = device_memory.max_memory_allocated(name)
    total = choice.facts.total_bytes
    return DeviceSample(choice.name, allocated, reserved, peak, total, utilization(name))


def free_cache(name: str) -> None:
    device_memory.empty_cache(name)


def reset_peak(name: str) -> None:
    device_memory.reset_peak_memory(name)


def set_memory_cap(name: str, fraction: float | None) -> None:
    """None lifts the cap."""
    device_memory.set_memory_fraction(1.0 if fraction is None else fraction, name)


def save_snapshot(name: str, path: str | Path) -> None:
    """Write the allocator's segments: JSON for a `.json` path, else torch's memory_viz pickle."""
    snapshot = {"segments": device_memory.memory_snapshot(name), "device_traces": []}
    file = Path(path).expanduser()
    is_json = file.suffix.lower() == ".json"
    partial = file.parent / f"{file.name}.partial"
    try:
        try:
            partial.write_bytes(
                msgspec.json.encode(snapshot) if is_json else pickle.dumps(snapshot)
            )
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(
            f"Cannot write {file}: {error.strerror}.", "Choose another place."
        ) from error


def _card(choice: DeviceChoice) -> DeviceCard:
    facts = choice.facts
    return DeviceCard(
        name=choice.name,
        kind=choice.kind,
        label=device_label(choice.kind, choice.index, facts),
        total_bytes=facts.total_bytes,
        capability=".".join(map(str, facts.capability)) if facts.capability else None,
        default_dtype=default_dtype(choice)[0],
        training=_training_settings(choice),
        lacks={str(feature): why for feature, why in LACKS[choice.kind].items()},
    )


def _training_settings(choice: DeviceChoice) -> TrainingSettings:
    if choice.kind == "npu":
        return TrainingSettings(fp16=True)
    if choice.kind != "cuda":
        return TrainingSettings()
    # tf32 came with bf16, in Ampere; transformers refuses it on older GPUs and on ROCm.
    is_recent = choice.facts.supports_bf16
    return TrainingSettings(
        bf16=is_recent,
        fp16=not is_recent,
        tf32=is_recent and not choice.facts.is_rocm,
        dataloader_pin_memory=True,
        optim="paged_adamw_8bit",
    )


def _runtime() -> dict[str, str]:
    runtime = {"python": platform.python_version(), "system": platform.platform()}
    for package in ("torch", "torch_npu", "triton"):
        try:
            runtime[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    built_with = sys.modules.get("torch.version")
    for toolkit in ("cuda", "hip"):
        if version := getattr(built_with, toolkit, None):
            runtime[toolkit] = str(version)
    return runtime
