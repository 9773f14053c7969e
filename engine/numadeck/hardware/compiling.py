"""Whether torch.compile is wanted and can work here, and its cache. Never imports torch."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path
from typing import cast, get_args

import msgspec

from numadeck.errors import SettingsError, StorageError
from numadeck.folders import user_folder
from numadeck.hardware.devices import explicit_or_environment, has_python_headers
from numadeck.hardware.probe import DeviceKind
from numadeck.settings import CompileMode
from numadeck.settings.readers import SWITCH_WORDS

_OLDEST_TORCH = (2, 11)


class CompileCheck(msgspec.Struct, frozen=True):
    name: str
    ok: bool
    detail: str  # What was found, or what to do.


class CompileReadiness(msgspec.Struct, frozen=True):
    checks: tuple[CompileCheck, ...]

    @property
    def missing(self) -> tuple[str, ...]:
        return tuple(f"{check.name}: {check.detail}" for check in self.checks if not check.ok)


def requested_compile(asked: str) -> CompileMode | None:
    """The explicit mode, else `NUMADECK_COMPILE`, else None."""
    text, origin = explicit_or_environment(asked, "NUMADECK_COMPILE")
    mode = text.strip().lower()
    mode = SWITCH_WORDS.get(mode, mode)
    if mode in ("", "auto"):
        return None
    if mode not in get_args(CompileMode):
        raise SettingsError(
            f"{text!r} is not a compile mode ({origin}).",
            "Use off, on, force or script.",
            setting="compile",
        )
    return cast(CompileMode, mode)


def resolve_compile(asked: str) -> CompileMode:
    return requested_compile(asked) or "off"


def compile_readiness(kind: DeviceKind) -> CompileReadiness:
    """What torch.compile needs on this kind of device, and whether each is there."""
    checks = [_check_version(), _check_dynamo()]
    if kind in ("cuda", "npu"):
        has_triton = importlib.util.find_spec("triton") is not None
        checks.append(CompileCheck("Triton", has_triton, "found" if has_triton else "install it"))
    if kind == "cpu":
        checks.append(_check_compiler())
    if kind != "mps":
        has_headers = has_python_headers()
        detail = "found" if has_headers else "install Python's development package"
        checks.append(CompileCheck("Python headers", has_headers, detail))
    return CompileReadiness(tuple(checks))


def compile_cache_folder() -> Path:
    """numadeck's own, so that clearing it spares what other programs compiled."""
    return user_folder("cache") / "compiled"


def clear_compile_cache() -> int:
    """Delete the compiled kernels on disk, and return the bytes freed."""
    folder = compile_cache_folder()
    try:
        size = sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())
        if folder.exists():
            shutil.rmtree(folder)
    except OSError as error:
        raise StorageError(
            f"Cannot clear {folder}: {error.strerror or error}.", "Check its permissions."
        ) from error
    return size


def _check_version() -> CompileCheck:
    try:
        version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return CompileCheck("torch", False, "install it")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= _OLDEST_TORCH:
        return CompileCheck("torch", True, version)
    return CompileCheck("torch", False, "upgrade {} to {}.{}".format(version, *_OLDEST_TORCH))


def _check_dynamo() -> CompileCheck:
    for variable in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
        if os.environ.get(variable) == "1":
            return CompileCheck("dynamo", False, f"unset {variable}")
    spec = importlib.util.find_spec("torch")
    if spec and spec.origin and Path(spec.origin).with_name("_dynamo").is_dir():
        return CompileCheck("dynamo", True, "found")
    return CompileCheck("dynamo", False, "install a torch that includes it")


def _check_compiler() -> CompileCheck:
    wanted = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    found = shutil.which(wanted)
    return CompileCheck("C++ compiler", bool(found), found or f"install {wanted}, or set CXX")
