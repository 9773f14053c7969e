"""Each way of installing gives a working product, in a clean environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from numadeck.libraries import requirements
from numadeck.settings import DEFAULT_MODEL

ROOT = Path(__file__).parents[2]
CONSTRAINTS = str(ROOT / "constraints.txt")
QUESTION = "What is the capital of France?"


def run(*command, cwd):
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "QT_QPA_PLATFORM")}
    done = subprocess.run(
        command, cwd=cwd, env=inherited, capture_output=True, text=True, timeout=1800
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def built(kind, folder):
    tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = f"--{kind}", "--no-isolation", "--outdir", folder
    run("env", f"PATH={tools}", sys.executable, "-m", "build", *options, cwd=ROOT)
    return next(folder.glob("numadeck-*"))


def constraints(versions, folder):
    """Flags for pip. A user's plain install takes the newest versions that numadeck admits."""
    if versions != "oldest":
        return ["--constraint", CONSTRAINTS] if versions == "pinned" else []
    lowest = (
        f"{name}=={bound.version}\n"
        for name, requirement in requirements().items()
        for bound in requirement.specifier
        if bound.operator == ">="
    )
    (path := folder / "oldest.txt").write_text("".join(lowest))
    return ["--constraint", path]


@pytest.mark.parametrize(
    ("way", "versions"),
    [
        pytest.param("wheel", "newest", marks=pytest.mark.slow),
        pytest.param("sdist", "pinned", marks=pytest.mark.install),
        pytest.param("git", "oldest", marks=pytest.mark.install),
    ],
)
def test_an_installed_copy_runs_the_window_and_generates(way, versions, tmp_path):
    source = f"git+{ROOT.as_uri()}" if way == "git" else built(way, tmp_path)
    if way == "wheel":  # It needs no library that manylinux does not promise.
        audit = json.loads(
            run(sys.executable, "-m", "auditwheel", "show", "--json", source, cwd=ROOT)
        )
        assert (audit["overall_tag"].startswith("manylinux"), audit["external_libs"]) == (True, {})
    home = tmp_path / "venv"
    venv.create(home, with_pip=True)
    python, numadeck = home / "bin/python", home / "bin/numadeck"
    install = "-m", "pip", "install", "--no-compile", *constraints(versions, tmp_path)
    run(python, *install, source, cwd=tmp_path)

    assert json.loads(run(numadeck, "doctor", "--json", cwd=tmp_path))["healthy"]
    question = "--prompt", QUESTION, "--temperature", "0"
    assert "Paris" in run(numadeck, "run", DEFAULT_MODEL, *question, cwd=tmp_path)

    script = shutil.copy(Path(__file__).with_name("use_the_window.py"), tmp_path)
    facts = json.loads(run("xvfb-run", "--auto-servernum", python, script, cwd=tmp_path))
    assert "Paris" in facts["reply"]
    assert Path(facts["package"]).is_relative_to(home)
    assert (facts["platform"], facts["has_icon"]) == ("xcb", True)
    shutil.rmtree(home)  # Gigabytes, which pytest would keep.
