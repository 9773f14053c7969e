"""The libraries that numadeck stands on, and how to tell their faults from a file's."""

from collections.abc import Callable
from importlib import metadata
from typing import TYPE_CHECKING

from numadeck.errors import InstallationError

if TYPE_CHECKING:
    from packaging.requirements import Requirement


def requirements() -> dict[str, "Requirement"]:
    """What numadeck asks for, by each library's canonical name."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    parsed = map(Requirement, metadata.requires("numadeck") or ())
    return {canonicalize_name(each.name): each for each in parsed if each.marker is None}


def installed_version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def library_fault(library: str, reason: str) -> InstallationError:
    installed = f"{library} {installed_version(library) or ''}".strip()
    wanted = requirements().get(library, library)
    return InstallationError(
        f"The library {installed} does not work with numadeck: {reason.rstrip('.')}.",
        f"Your files are not the cause. Run `pip install --force-reinstall '{wanted}'`.",
    )


def require_working(library: str, sample: Callable[[], object]) -> None:
    """Run a `sample` whose input is known to be good, so that only the library can fail it."""
    try:
        sample()
    except MemoryError:
        raise
    except Exception as error:
        raise library_fault(library, str(error) or type(error).__name__) from error
