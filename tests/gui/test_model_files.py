import json
import os
import shutil
import subprocess
import sys

import gguf
import pytest
from gguf import GGMLQuantizationType as Type
from PySide6.QtCore import Qt

from numadeck.checkpoints.choices import ModelChoice
from numadeck.loading.choosing import fit_choices
from numadeck.monitor import Monitor
from numadeck.settings import Settings
from numadeck.units import format_bytes
from tests.architectures.test_adapters import trained
from tests.checkpoints.gguf_files import small_gguf, write_gguf
from tests.checkpoints.samples import write_json
from tests.planning.machines import two_sockets
from tests.support.blocks import WIDE
from tests.support.prediction import with_prediction
from tests.support.tiny_models import tiny_model


def rows(table):
    model = table.model()
    columns = range(model.columnCount())
    return [[model.index(row, at).data() for at in columns] for row in range(model.rowCount())]


@pytest.fixture
def blocky():
    return tiny_model("llama", tokenizer=True, **WIDE)


@pytest.fixture
def quants(hub, blocky):
    folder = hub.root / "acme" / "quants"
    folder.mkdir(parents=True)
    for name, kind in {"q4_0": Type.Q4_0, "q8_0": Type.Q8_0, "tq2_0": Type.TQ2_0}.items():
        write_gguf(folder / f"{name}.gguf", blocky.config, blocky.tensors, kind=lambda _, k=kind: k)
    (folder / "junk.gguf").write_text("not a model")
    return folder


def test_several_files_are_offered_with_fit_and_a_conversion_shows_its_cost(launch, quants, hub):
    app = launch("acme/quants")
    panel = app.window.model
    app.click(panel.notice.action)
    dialog = panel.file_choice
    app.until(lambda: len(dialog.fits) == 4)
    junk, tq2, q4, q8 = rows(dialog.table)
    assert junk[-1] == "cannot load"
    assert "junk.gguf" in dialog.note.text()
    assert not dialog.use.isEnabled()
    assert q4[:3] == ["q4_0.gguf", format_bytes((quants / "q4_0.gguf").stat().st_size), "no"]
    assert q4[3] != tq2[3] == q8[3]  # In memory, tq2_0 is widened.
    assert {row[-1] for row in (q4, q8, tq2)} == {"fits"}
    assert not list(hub.cache.rglob("snapshots/*/*.gguf"))

    for key in (Qt.Key.Key_Down, Qt.Key.Key_Return):
        app.qtbot.keyClick(dialog.table, key)
    app.settle()
    assert app.state.preview.settings.model == "acme/quants/tq2_0.gguf"
    tensors = gguf.GGUFReader(quants / "tq2_0.gguf").tensors
    blocks = sum(each.n_elements // 256 for each in tensors if each.tensor_type == Type.TQ2_0)
    cost = f"+{format_bytes(blocks * (8 * 34 - 66))}"
    assert f"tq2_0 → q8_0 {cost}" in app.window.quantization.conversions.text()
    app.click(app.window.quantization.all_conversions)
    assert panel.tensors_dialog.conversions.isVisible()
    assert [row[-1] for row in rows(panel.tensors_dialog.conversions)] == [cost]


def test_plan_lists_several_files_with_their_fit(quants):
    def plan(*flags):
        command = [sys.executable, "-m", "numadeck", "plan", "acme/quants", *flags]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 1
        assert "Name one" in result.stderr
        return result.stdout

    assert plan().count(" fits") == 3
    choices = json.loads(plan("--json"))["choices"]
    assert [each["fits"] for each in choices] == [False, True, True, True]


def test_a_choice_is_judged_against_the_machine(quants, monkeypatch):
    small = two_sockets(gibibytes=1)
    monkeypatch.setattr("numadeck.loading.inspection.read_topology", lambda: small)
    choices = [ModelChoice("acme/quants/q4_0.gguf", "q4_0.gguf", 0, downloaded=False)]
    for context, verdict in ((64, "fits"), (1 << 24, "does not fit")):
        [fit] = fit_choices(choices, Settings(device="cpu", context=context), Monitor())
        assert fit.verdict == verdict


def test_the_library_lists_other_programs_and_survives_odd_names(
    launch, tiny, hub, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    odd = os.fsdecode(b"caf\xe9")
    for name in (".lmstudio/models/a/b/s.gguf", "llama/c.gguf", "ollama/blobs/sha256-ab"):
        small_gguf(tmp_path / name)
    shutil.copytree(tmp_path / "llama", tmp_path / ".lmstudio/models" / odd)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:ab"}
    for name in (odd, "café"):
        (manifests := tmp_path / "ollama/manifests/registry/library" / name).mkdir(parents=True)
        write_json(manifests / "7b", {"layers": [layer]})

    app = launch(tiny.path)
    app.click(app.window.model.browse)
    library = app.window.model.library
    app.until(lambda: "Searching" not in library.subtitle.text())
    found = {row[0]: row[-1] for row in rows(library.table) if row[-1] != "built in"}
    assert found == {"c.gguf": "llama.cpp", "café:7b": "Ollama", "s.gguf": "LM Studio"}
    assert "not UTF-8" in app.window.banner.cause.text()

    library.add_folder(str(tmp_path / odd))
    assert "not a UTF-8 name" in library.subtitle.text()
    app.session.edit(model=str(tmp_path / odd))
    app.session.save_preferences()
    app.settle()
    assert len(app.messages()) == 1
    app.enter(app.window.model.address, tiny.path)
    app.load()
    assert app.state.model


def test_an_export_is_written_with_its_notices_and_replaces_nothing(launch, blocky, tmp_path):
    app = launch(blocky.path, quant="q8align")
    assert "Load a model" in app.window.toolbar.export.toolTip()
    app.load()
    app.click(app.window.toolbar.export)
    dialog = app.window.toolbar.export_dialog
    (target := tmp_path / "<b>out.gguf").write_text("mine")
    app.enter(dialog.path, target)
    assert "exists" in dialog.notice.cause.text()
    assert target.read_text() == "mine"

    dialog.overwrite.setChecked(True)
    app.click(dialog.export)
    assert dialog.notice.isHidden()
    assert str(target) in dialog.outcome.text()
    assert "q8align" in dialog.notices.text()
    assert Type.Q8_0 in {tensor.tensor_type for tensor in gguf.GGUFReader(target).tensors}


def test_an_export_shows_progress_and_a_cancel_leaves_no_file(launch, tmp_path):
    app = launch()
    app.session.edit(threads=1)
    app.load()
    app.click(app.window.toolbar.export)
    dialog, requests = app.window.toolbar.export_dialog, app.session.requests
    bars = []

    def cancel_at_the_first_bytes():
        if requests.work.progress.total:
            bars.append(dialog.progress.bar.isVisible())
            dialog.cancel.click()

    requests.progressed.connect(cancel_at_the_first_bytes)
    app.enter(dialog.path, tmp_path / "out.gguf")
    assert bars[0]
    assert dialog.outcome.text().startswith("Cancelled")
    assert list(tmp_path.iterdir()) == []


def test_a_reranker_ranks_the_later_lines_against_the_first(launch):
    app = launch("cross-encoder/ms-marco-MiniLM-L6-v2")
    app.load()
    view = app.window.tasks.view
    view.composer.setPlainText("What causes tides?\nBread needs yeast.\nThe Moon causes tides.")
    app.click(view.send)
    assert [each.label[:5] for each in view.display.scores] == ["The M", "Bread"]


def test_an_adapter_and_the_mtp_layer_are_chosen_in_the_model_panel(launch):
    model, _ = with_prediction("glm4_moe")
    adapter, _ = trained(model, target_modules=["q_proj"])
    app = launch(model.path)
    panel = app.window.model
    app.qtbot.keyClicks(panel.draft, "The model")
    app.qtbot.keyClicks(panel.adapter, "A LoRA")
    app.enter(panel.library.search, adapter)
    app.load()
    loaded = app.state.model.preview
    assert (loaded.settings.draft, loaded.name) == ("mtp", f"{model.path.name}+{adapter.name}")
    app.say("Hi")
    assert not app.messages()
