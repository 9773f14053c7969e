"""Turns what people type, as keywords, flags or panel fields, into one validated `Settings`."""

import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, get_args

import msgspec

from numadeck.errors import SettingsError
from numadeck.settings import (
    BackendName,
    CompileMode,
    Dtype,
    KvFormat,
    Quant,
    Role,
    Settings,
    Store,
    Task,
    WeightLayout,
)

# Far above anything real, so that a slip of the finger is refused instead of allocated.
MAX_CPUS = 8192
MAX_SHARDS = 1024
MAX_BATCH = 1 << 16
MAX_CONTEXT = 1 << 24

_DEFAULTS = Settings()
_FLOAT_ALIASES = {
    **dict.fromkeys(("float32", "f32", "full"), "fp32"),
    **dict.fromkeys(("float16", "f16", "half"), "fp16"),
    "bfloat16": "bf16",
}
_FORMAT_ALIASES = {**_FLOAT_ALIASES, "q8": "q8_0", "q4": "q4_0", "q8_align": "q8align"}
_SWITCHES = {
    **dict.fromkeys(("on", "true", "yes", "1"), "on"),
    **dict.fromkeys(("off", "false", "no", "0"), "off"),
}
_UNITS = {
    "B": 1,
    **{f"{letter}B": 1000**power for power, letter in enumerate("KMGT", 1)},
    **{f"{letter}iB": 1024**power for power, letter in enumerate("KMGT", 1)},
}
_TASK_ALIASES = {"generation": "generate", "embedding": "embed", "classification": "classify"}

Reader = Callable[[object], object]


def parse_settings(values: Mapping[str, object], base: Settings = _DEFAULTS) -> Settings:
    """`base` with `values` applied. None, "" and "auto" restore a setting's default.

    Values may be typed or text. One `SettingsError` names every problem.
    """
    parsed: dict[str, object] = {}
    problems: list[SettingsError] = []
    for key, value in values.items():
        name = _word(key)
        if name not in _READERS:
            problems.append(_unknown_name(key))
        elif name != "model" and _is_unset(value):
            parsed[name] = getattr(_DEFAULTS, name)
        else:
            try:
                parsed[name] = _READERS[name](value)
            except _Unreadable as wanted:
                cause = f"{name} cannot be {value!r}."
                problems.append(SettingsError(cause, f"For {name}, give {wanted}."))
    settings = msgspec.structs.replace(base, **parsed)
    problems = problems or list(_conflicts(settings))
    if problems:
        raise SettingsError(
            " ".join(problem.cause for problem in problems),
            " ".join(problem.remedy for problem in problems),
        )
    return settings


def format_cpus(cpus: Iterable[Iterable[int]]) -> str:
    """CPU lists as `parse_settings` reads them: "0-3,8;4-7"."""
    return ";".join(_format_ranges(group) for group in cpus)


def parse_size(name: str, value: object) -> int:
    """Bytes from text such as "4 GiB" or "900MB"."""
    try:
        return _size(value)
    except _Unreadable as wanted:
        raise SettingsError(f"{name} cannot be {value!r}.", f"Give {wanted}.") from None


def format_size(size: int) -> str:
    """Exactly `size` bytes, in the largest unit that divides it."""
    unit = max((unit for unit in _UNITS if size % _UNITS[unit] == 0), key=_UNITS.__getitem__)
    return f"{size // _UNITS[unit]} {unit}"


class _Unreadable(Exception):
    """Holds a description of what a reader accepts."""


def _word(value: object) -> str:
    return str(value).strip().lower().replace("-", "_")


def _is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and _word(value) in ("", "auto"))


def _unknown_name(key: str) -> SettingsError:
    close = difflib.get_close_matches(_word(key), _READERS, n=1)
    remedy = f"Did you mean {close[0]}?" if close else f"The settings are {', '.join(_READERS)}."
    return SettingsError(f"There is no setting called {key!r}.", remedy)


def _conflicts(settings: Settings) -> Iterable[SettingsError]:
    cpus, nodes = settings.cpus, settings.nodes
    if cpus and nodes and len(cpus) != len(nodes):
        yield SettingsError(
            f"cpus has {len(cpus)} list(s), but nodes has {len(nodes)} entries.",
            "Give one CPU list for each node, separated by semicolons.",
        )
    if cpus and settings.threads not in (None, listed := sum(map(len, cpus))):
        yield SettingsError(
            f"threads is {settings.threads}, but cpus lists {listed}.",
            "Leave threads out: each listed CPU gets one thread.",
        )


def _choice(choices: Iterable[str], aliases: Mapping[str, str] | None = None) -> Reader:
    known = {choice: choice for choice in choices}
    spellings = {alias: name for alias, name in (aliases or {}).items() if name in known} | known

    def read(value: object) -> str:
        word = _word(value).removeprefix("torch.")
        if word not in spellings:
            raise _Unreadable(f"one of {', '.join(known)}")
        return spellings[word]

    return read


def _whole(value: object, lowest: int, highest: int) -> int:
    text = str(value).strip()
    if not re.fullmatch(r"[0-9]{1,12}", text) or not lowest <= int(text) <= highest:
        raise _Unreadable(f"a whole number from {lowest} to {highest:,}")
    return int(text)


def _count(highest: int) -> Reader:
    return lambda value: _whole(value, 1, highest)


def _switch(value: object) -> bool:
    if _word(value) not in _SWITCHES:
        raise _Unreadable("on or off")
    return _SWITCHES[_word(value)] == "on"


def _fraction(value: object) -> float:
    text = str(value).strip().replace(",", ".")
    try:
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        fraction = math.nan
    if not 0 < fraction <= 1:
        raise _Unreadable("a share above 0 and at most 1, such as 0.8 or 80%")
    return fraction


def _size(value: object) -> int:
    # A comma before three digits could mean thousands or decimals, so it is refused.
    match = re.fullmatch(r"([0-9]{1,16}(?:\.[0-9]*|,[0-9]{1,2})?)\s*([a-z]*)", _word(value))
    units = {unit.lower(): size for unit, size in _UNITS.items()} | {"": 1}
    units |= {unit[0].lower(): size for unit, size in _UNITS.items() if "i" in unit}
    size = round(float(match[1].replace(",", ".")) * units.get(match[2], 0)) if match else 0
    if not 1024 <= size < 1 << 60:
        raise _Unreadable("a size with its unit, such as 900MB or 4.5GiB")
    return size


def _model(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not (text := os.fsdecode(value).strip()):
        raise _Unreadable("a hub id, a folder or a file")
    return text


def _draft(value: object) -> str | None:
    if _word(value) in ("off", "none", "false"):
        return None
    return "lookup" if _word(value) == "lookup" else _model(value)


def _device(value: object) -> str:
    """Whether the device is present is for the machine that runs the model to say."""
    match = re.fullmatch(r"cpu|mps|(cuda|npu)(?::([0-9]{1,4}))?", "".join(_word(value).split()))
    if match is None:
        raise _Unreadable("auto, cpu, cuda, cuda:N, npu, npu:N or mps")
    return f"{match[1]}:{int(match[2])}" if match[2] else match[0]


def _ids(value: object, most: int) -> tuple[int, ...]:
    """Reads 3, [0, 1] or "0-3,8", keeping the order and any repeats."""
    if isinstance(value, str | numbers.Number) or not isinstance(value, Iterable):
        text = re.sub(r"\s*-\s*", "-", str(value)).strip(" ,[]()")
        items: Iterable[object] = re.split(r"\s*,\s*|\s+", text)
    else:
        items = value
    ids: list[int] = []
    for item in items:
        first, dash, last = str(item).partition("-")
        start = _whole(first, 0, MAX_CPUS - 1)
        ids += range(start, _whole(last if dash else first, start, MAX_CPUS - 1) + 1)
        if len(ids) > most:
            raise _Unreadable(f"at most {most:,} entries")
    return tuple(ids)


def _nodes(value: object) -> tuple[int, ...]:
    try:
        return _ids(value, MAX_SHARDS)
    except _Unreadable:
        raise _Unreadable("node ids such as 0, 0,1 or 0-3") from None


def _cpus(value: object) -> tuple[tuple[int, ...], ...]:
    wanted = _Unreadable("a CPU list for each node, such as 0-3,8;4-7")
    groups: list[object] = [value]
    if isinstance(value, str):
        groups = list(re.split(r"[;/]", value.strip(" ;")))
    elif isinstance(value, Iterable):
        items = list(value)
        groups = items if all(isinstance(item, Iterable) for item in items) else [items]
    try:
        cpus = tuple(_ids(group, MAX_CPUS) for group in groups)
    except _Unreadable:
        raise wanted from None
    if not all(cpus):
        raise wanted
    return cpus


def _format_ranges(ids: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in ids:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def _pairs(value: object) -> dict[str, object]:
    """Reads a mapping or "a=x,b=y". A name alone means "on"."""
    if isinstance(value, Mapping):
        return {_word(name): item for name, item in value.items()}
    entries = (entry.partition("=") for entry in re.split(r"[,;]", str(value)) if entry.strip())
    return {_word(name): item if equals else "on" for name, equals, item in entries}


def _role_placement(value: object) -> dict[object, object]:
    roles, stores = get_args(Role), get_args(Store)
    try:
        return {
            _choice(roles)(role): _choice(stores)(store)
            for role, store in _pairs(value).items()
            if not _is_unset(store)
        }
    except _Unreadable:
        raise _Unreadable(
            f"ROLE=METHOD pairs such as head=mirror,down=split (roles: {', '.join(roles)}; "
            f"methods: {', '.join(stores)})"
        ) from None


def _layout(value: object) -> WeightLayout:
    if isinstance(value, WeightLayout):
        return value
    names = WeightLayout.__struct_fields__
    try:
        switches: dict[Any, bool] = {
            _choice(names)(name): _switch(switch)
            for name, switch in _pairs(value).items()
            if not _is_unset(switch)
        }
    except _Unreadable:
        raise _Unreadable(f"NAME=on or NAME=off pairs (names: {', '.join(names)})") from None
    return WeightLayout(**switches)


_READERS: dict[str, Reader] = {
    "model": _model,
    "task": _choice(("auto", *get_args(Task)), _TASK_ALIASES),
    "pooling": _choice(("auto", "last", "mean"), {"last_token": "last", "average": "mean"}),
    "draft": _draft,
    "device": _device,
    "backend": _choice(("auto", *get_args(BackendName)), {"pytorch": "torch"}),
    "dtype": _choice(("auto", *get_args(Dtype)), _FLOAT_ALIASES),
    "isa": _word,  # The native module knows which instruction sets exist.
    "compile": _choice(("auto", *get_args(CompileMode)), _SWITCHES),
    "layout": _layout,
    "memory_fraction": _fraction,
    "quant": _choice(("auto", *get_args(Quant)), _FORMAT_ALIASES),
    "head_quant": _choice(("auto", *get_args(Quant)), _FORMAT_ALIASES),
    "calibrate": _switch,
    "weight_budget": _size,
    "kv": _choice(("auto", *get_args(KvFormat)), _FORMAT_ALIASES),
    "context": _count(MAX_CONTEXT),
    "batch": _count(MAX_BATCH),
    "parallel": _count(256),
    "cache_tokens": _count(MAX_CONTEXT),
    "threads": _count(MAX_CPUS),
    "nodes": _nodes,
    "cpus": _cpus,
    "placement": _choice(get_args(Store)),
    "role_placement": _role_placement,
    "overcommit": _switch,
}
