"""Files shipped with numadeck."""

from pathlib import Path


def resource(*parts: str) -> Path:
    """The path of a file under `resources/`, in an installed wheel or a checkout."""
    package = Path(__file__).parent
    installed = package / "resources"
    return (installed if installed.is_dir() else package.parents[1] / "resources").joinpath(*parts)
