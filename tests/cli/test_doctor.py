import configparser
import json
import os
import shlex
import subprocess
import sys
from importlib import metadata

from numadeck import _native


def numadeck(*arguments, python=sys.executable, **variables):
    command = [python, "-m", "numadeck", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_a_headless_installation_is_healthy_and_no_secret_is_printed(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    secrets = {"HF_TOKEN": "hf_secret", "NUMADECK_API_KEY": "key_secret"}
    done = numadeck("doctor", "--json", QT_QPA_PLATFORM="xcb", DISPLAY="", **secrets, **offline)
    report = json.loads(done.stdout)
    assert (done.returncode, report["healthy"]) == (0, True)
    assert "no display" in report["checks"]["window"]
    assert report["checks"]["kernels"].startswith(_native.supported_isas()[0])
    assert report["libraries"]["huggingface-hub"] == metadata.version("huggingface_hub")
    assert "known reply on native and torch" in report["checks"]["generation"]
    assert "MISSING" not in report["libraries"].values()
    assert "secret" not in done.stdout


def test_every_failed_check_is_explained(tmp_path):
    (tmp_path / "file").touch()
    # As in tokenizers 1.0.
    (tmp_path / "sitecustomize.py").write_text("import tokenizers; del tokenizers.Tokenizer.encode")
    variables = {"NUMADECK_HOME": str(tmp_path / "file"), "NUMADECK_DEVICE": "abacus"}
    done = numadeck("doctor", "--json", PYTHONPATH=str(tmp_path), **variables)
    checks = json.loads(done.stdout)["checks"]
    assert done.returncode == 1
    assert "cannot be written" in checks["folders"]
    assert "abacus" in checks["machine"]
    for name in ("tokenizers", "generation"):
        assert checks[name].startswith("FAILED: The library tokenizers")


def test_the_launcher_starts_this_installation(tmp_path):
    prefix = tmp_path / "my tools"
    prefix.symlink_to(sys.prefix)
    python = prefix / os.path.relpath(sys.executable, sys.prefix)
    assert numadeck("install-launcher", python=python, XDG_DATA_HOME=str(tmp_path)).returncode == 0
    entry = configparser.ConfigParser(interpolation=None)
    entry.read(tmp_path / "applications/numadeck.desktop")
    assert shlex.split(entry["Desktop Entry"]["Exec"])[:4] == [str(python), "-m", "numadeck", "gui"]
    icon = tmp_path / f"icons/hicolor/scalable/apps/{entry['Desktop Entry']['Icon']}.svg"
    assert "<svg" in icon.read_text()
