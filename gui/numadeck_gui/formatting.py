"""Numbers as the window writes them, the same in every locale."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from numadeck.protocol.shapes import random_source
from numadeck.settings import Settings
from numadeck.units import format_bytes


def rate(tokens_per_second: float | None) -> str:
    """Empty when nothing was measured."""
    if not tokens_per_second:
        return ""
    return f"{tokens_per_second:,.{1 if tokens_per_second < 100 else 0}f} tok/s"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes}:{rest:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
    )


def large_count(count: int) -> str:
    for size, letter in ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "K")):
        if count >= size * 0.9995:
            return f"{count / size:.3g}{letter}"
    return str(count)


def byte_change(size: int) -> str:
    """Empty when nothing changes."""
    return f"{'+' if size > 0 else '-'}{format_bytes(abs(size))}" if size else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def joined(*parts: str | None) -> str:
    return " · ".join(filter(None, parts))


def formats_label(quant: str, settings: Settings) -> str:
    """A head that was chosen changes the size, speed and quality that `quant` stands for."""
    return joined(quant, "" if settings.head_quant == "auto" else f"head {settings.head_quant}")


def setting_names(names: Iterable[str]) -> str:
    return ", ".join(name.replace("_", " ") for name in sorted(names))


def short_name(model: str) -> str:
    """The last part of a hub id or path, or the repository of a snapshot in the hub cache."""
    if (source := random_source(model)) is not None:
        return f"{short_name(source.removesuffix('/config.json'))} (random weights)"
    parts = PurePosixPath(model).parts or (model,)
    cached = [part for part in parts if part.startswith("models--")]
    return cached[-1].rpartition("--")[2] if cached else parts[-1]


def host_name(address: str) -> str:
    """Without the user, where room is short."""
    return address.rpartition("@")[2]


def short_time(seconds: float) -> str:
    return f"{seconds * 1000:.2g} ms" if seconds < 0.00995 else duration(seconds)
