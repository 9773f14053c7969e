"""The command line without enough memory or disk."""

import shutil
import subprocess
import sys

import pytest

from numadeck.errors import PromptError
from numadeck.monitor import Monitor
from numadeck.settings import DEFAULT_MODEL
from tests.checkpoints.samples import opened
from tests.faults.commands import assert_refused, in_shell
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and mounts")
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


@pytest.mark.parametrize(
    ("size", "flags", "words"),
    [
        ("1G", "", "limit of 8,000,000 characters"),
        *[("7900000", flags, "context of 4,096") for flags in ("", "--raw", "--task embed")],
    ],
)
def test_a_huge_prompt_is_refused_under_a_memory_cap(size, flags, words):
    run = f'numadeck run "$1" --prompt - --device cpu --threads 1 {flags}'
    done = in_shell(f'ulimit -d 1000000; yes "a b," | head -c {size} | {run}', DEFAULT_MODEL)
    assert_refused(done, words)


def test_a_long_text_that_fits_is_let_through():
    tokenizer = opened(tiny_model(tokenizer=True).path).load_text(Monitor()).tokenizer
    text = "a b," * 40_000
    tokenizer.check_room(text, len(tokenizer.encode(text)))
    with pytest.raises(PromptError, match="context of 50,000"):
        tokenizer.check_room(text, 50_000)


@pytest.mark.parametrize("flags", ["", "--json"])
def test_output_that_cannot_be_written(flags):
    assert_refused(in_shell(f"numadeck devices {flags} > /dev/full"), "No space left")


@pytest.fixture
def on_a_disk(tmp_path):
    """Runs a script in a 256 KiB file system that only it sees. $1 is a tiny model."""
    mount = 'mount -t tmpfs -o size=256k disk "$2" && cd "$2" || exit 99; '
    probe = [*OWN_MOUNTS, "mount", "-t", "tmpfs", "disk", tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("a file system cannot be mounted here")
    (disk := tmp_path / "disk").mkdir()
    model = tiny_model(tokenizer=True).path
    return lambda script: in_shell(mount + script, model, disk, within=OWN_MOUNTS)


FILL = "cat /dev/zero > filler 2> /dev/null; "
READ_ONLY = 'mount -o remount,ro disk "$2"; '


@pytest.mark.parametrize(("fault", "words"), [(FILL, "free"), (READ_ONLY, "Read-only")])
def test_a_failed_export_keeps_the_old_file(on_a_disk, fault, words):
    export = 'numadeck export "$1" --output a.gguf --overwrite'
    done = on_a_disk(f"echo old > a.gguf; {fault}{export} || {{ cat a.gguf; ls -A; false; }}")
    assert_refused(done, words)
    assert set(done.stdout.split()) - {"filler"} == {"old", "a.gguf"}


def test_a_full_disk_keeps_a_profile_and_the_history(on_a_disk):
    done = on_a_disk(
        'export NUMADECK_HOME="$2"; stores() { cat config/profiles/* data/* | cksum; }; '
        'bench() { numadeck bench "$1" --prefill 2 --decode 2 --repeats 1 > /dev/null; }; '
        f'numadeck profiles save mine "$1" > /dev/null; bench "$1"; stores; {FILL}'
        'bench "$1" || exit 3; numadeck profiles save mine "$1" --quant q4_0 || { stores; false; }'
    )
    assert_refused(done, "No space left")
    assert "This run is not in the history" in done.stderr
    before, after = done.stdout.splitlines()
    assert before == after


def test_a_download_onto_a_small_disk(on_a_disk, hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    shutil.copytree(tiny_model(tokenizer=True).path, hub.root / "acme/tiny")
    assert_refused(on_a_disk('HF_HUB_CACHE="$2" numadeck run acme/tiny --prompt Hi'), "free")
