"""A failed export leaves nothing, and loses nothing."""

import json
import os
import resource
import subprocess
import sys

import pytest

from numadeck.errors import CancelledError, StorageError
from numadeck.export.destination import whole_file
from numadeck.export.writing import export_model, load_and_export
from numadeck.monitor import Monitor
from numadeck.protocol import commands, events
from numadeck.protocol.client import EngineClient
from numadeck.settings import Settings
from tests.export.exporting import loaded
from tests.service.waiting import only
from tests.support.tiny_models import tiny_model


@pytest.fixture(scope="module")
def runner():
    with loaded(tiny_model(tokenizer=True).path, quant="fp32") as model:
        yield model


@pytest.fixture
def earlier(tmp_path):
    """A file that the export would replace, and which must be all that is left."""
    path = tmp_path / "model.gguf"
    path.write_bytes(b"earlier")
    yield path
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"earlier"]


@pytest.fixture(params=["nameless", "named"])
def _either_draft(request, monkeypatch):
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)


class CancelsHalfway(Monitor):
    def progress(self, stage, done, total, unit="bytes"):
        if done > total / 2:
            self.cancel()


@pytest.mark.usefixtures("_either_draft")
def test_a_cancel(runner, earlier):
    with pytest.raises(CancelledError):
        export_model(runner, str(earlier), True, CancelsHalfway())


@pytest.mark.usefixtures("_either_draft")
@pytest.mark.parametrize("room", [1000, 100_000], ids=["in the header", "in the data"])
def test_a_disk_that_takes_no_more(runner, earlier, room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(StorageError, match="Cannot write"):
            export_model(runner, str(earlier), True, Monitor())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_file_that_cannot_fit_is_not_begun(earlier):
    with pytest.raises(StorageError, match="its disk has"), whole_file(earlier, 1 << 60):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has nameless files")
def test_a_process_that_dies_while_writing(earlier):
    script = (
        "import os, sys, pathlib; from numadeck.export.destination import whole_file\n"
        "with whole_file(pathlib.Path(sys.argv[1]), 4) as draft:\n"
        "    draft.write_bytes(b'half'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, earlier]).returncode == 9


@pytest.mark.parametrize(
    ("name", "expected"), [("model.gguf", "exists"), (".", "not a file"), ("a/b", "no folder")]
)
def test_a_bad_destination(runner, earlier, name, expected):
    with pytest.raises(StorageError, match=expected):
        export_model(runner, str(earlier.parent / name), False, Monitor())


def test_the_command_and_the_engine_write_the_same_file(tmp_path):
    source = str(tiny_model(tokenizer=True).path)
    first, second = tmp_path / "first.gguf", tmp_path / "second.gguf"
    second.write_bytes(b"earlier")
    command = [sys.executable, "-m", "numadeck", "export", source, "--output", first, "--json"]
    printed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    seen = []
    with EngineClient() as engine:
        engine.call(commands.Load(Settings(source, device="cpu", threads=1)))
        report = engine.call(commands.Export(str(second), overwrite=True), seen.append).report
        engine.call(commands.Load(Settings(str(first), device="cpu", threads=1)))
        with pytest.raises(StorageError, match="own source"):
            engine.call(commands.Export(str(first), overwrite=True))
    assert first.read_bytes() == second.read_bytes()
    assert [each.text for each in only(seen, events.Warned)] == printed["notices"] != []
    assert only(seen, events.Progress)[-1].done <= report.size_bytes == printed["size_bytes"]


def test_a_cache_that_nothing_will_use_does_not_stop_an_export(tmp_path):
    settings = Settings(str(tiny_model(tokenizer=True).path), threads=1, cache_tokens=1)
    assert load_and_export(settings, str(tmp_path / "model.gguf"), False, Monitor()).tensors
