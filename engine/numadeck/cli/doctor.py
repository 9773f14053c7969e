"""`numadeck doctor`."""

import os
import platform
from collections.abc import Callable

import typer

import numadeck
from numadeck.cli.flags import AsJson
from numadeck.cli.output import print_facts, print_json
from numadeck.errors import DeviceError, NumadeckError, StorageError
from numadeck.settings import Settings
from numadeck.units import format_bytes

# Named one by one, so that no key or token ends up in a bug report.
_VARIABLES = (
    "NUMADECK_DEVICE", "NUMADECK_DTYPE", "NUMADECK_COMPILE", "NUMADECK_CACHE", "NUMADECK_HOME",
    "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "CUDA_VISIBLE_DEVICES",
    "QT_QPA_PLATFORM", "QT_SCALE_FACTOR", "XDG_SESSION_TYPE",
)  # fmt: skip


def doctor(as_json: AsJson = False) -> None:
    """Check the installation, and print what a bug report needs. Exits 1 if it cannot work."""
    checks = {name: _attempt(check) for name, check in _CHECKS.items()}
    sections = {
        "system": {
            "numadeck": numadeck.__version__,
            "python": platform.python_version(),
            "platform": platform.platform(),
        },
        "checks": {name: text for name, (_, text) in checks.items()},
        "libraries": _library_versions(),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }
    # A server without a display is a working installation.
    is_healthy = all(passed for name, (passed, _) in checks.items() if name != "window")
    if as_json:
        print_json({"healthy": is_healthy, **sections})
    else:
        for title, facts in sections.items():
            print_facts(title.capitalize(), facts)
    raise typer.Exit(0 if is_healthy else 1)


def _attempt(check: Callable[[], str]) -> tuple[bool, str]:
    try:
        return True, check()
    except NumadeckError as error:
        return False, f"FAILED: {error}"
    except Exception as error:
        return False, f"FAILED: {error!r}"


def _library_versions() -> dict[str, str]:
    from numadeck.libraries import installed_version, requirements

    return {name: installed_version(name) or "MISSING" for name in requirements()}


def _check_libraries() -> str:
    from numadeck.libraries import installed_version, library_fault, requirements

    for name, requirement in requirements().items():
        if (version := installed_version(name)) is None:
            raise library_fault(name, "it is not installed")
        if not requirement.specifier.contains(version, prereleases=True):
            raise library_fault(name, f"numadeck needs {requirement.specifier}")
    return "every version is one that numadeck admits"


def _check_tokenizers() -> str:
    from numadeck.text.samples import SAMPLES, require_tokenizing

    for library in SAMPLES:
        require_tokenizing(library)
    return f"{', '.join(SAMPLES)} each cut and restore a text"


def _check_generation() -> str:
    from numadeck.cli.sample_model import chat_with_sample

    backends = ("native", "torch")
    for backend in backends:
        chat_with_sample(backend)
    return f"a built-in model gives its known reply on {' and '.join(backends)}"


def _check_kernels() -> str:
    from numadeck import _native

    return ", ".join(_native.supported_isas())


def _check_machine() -> str:
    from numadeck.service.machine import describe_machine

    machine = describe_machine(Settings())
    if machine.problem or machine.resolved is None:
        raise DeviceError(str(machine.problem))
    topology = machine.topology
    nodes = (
        f"node {node.id}: {len(node.cpus)} CPUs, {format_bytes(node.memory_bytes)}"
        for node in topology.nodes
    )
    device = f"device {machine.resolved.name}, backend {machine.resolved.backend}"
    headroom = f"{format_bytes(topology.headroom_bytes)} free"
    findings = (advice.finding for advice in machine.advice)
    return "\n".join((topology.cpu_model, *nodes, headroom, device, *findings))


def _check_engine() -> str:
    from numadeck.protocol.client import EngineClient
    from numadeck.protocol.commands import DescribeMachine

    with EngineClient() as engine:
        engine.call(DescribeMachine(Settings()))
    return "starts and answers"


def _check_folders() -> str:
    from numadeck.folders import user_folder

    folders = user_folder("config"), user_folder("data"), user_folder("cache")
    for folder in folders:
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise StorageError(f"{folder} cannot be written.", "Set NUMADECK_HOME elsewhere.")
    return "\n".join(map(str, folders))


def _check_window() -> str:
    from numadeck_gui.shell.display import check_display

    check_display()
    return "a display and Qt's libraries are present"


_CHECKS = {
    "versions": _check_libraries,
    "tokenizers": _check_tokenizers,
    "generation": _check_generation,
    "kernels": _check_kernels,
    "machine": _check_machine,
    "engine": _check_engine,
    "folders": _check_folders,
    "window": _check_window,
}
