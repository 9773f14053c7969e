"""Which model to load, and what numadeck makes of it."""

from functools import cached_property, partial

from PySide6.QtWidgets import QFileDialog, QMenu

from numadeck.protocol.events import Failed
from numadeck.protocol.reports import ModelSummary
from numadeck.units import format_bytes
from numadeck_gui.formatting import counted, joined, large_count, short_name
from numadeck_gui.link.session import Session
from numadeck_gui.panels.file_choice import FileChoiceDialog
from numadeck_gui.panels.form import MODEL_SETTINGS, Panel, failure_among, options_of, show_failure
from numadeck_gui.panels.library import LibraryDialog
from numadeck_gui.panels.paths import ask_engine_path
from numadeck_gui.panels.tensors import TensorsDialog
from numadeck_gui.widgets.controls import Button, Choice, Entry, Option, set_available
from numadeck_gui.widgets.layout import column, frame, row
from numadeck_gui.widgets.text import Line

_ANOTHER_MODEL = object()


class ModelPanel(Panel):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Model")
        self.tensors = Button("Tensors…", lambda: self.tensors_dialog.present(), kind="link")
        self.address = Entry("Hub id, folder or file")
        self.address.setAccessibleName("Model")
        self.address.edited.connect(self.choose)
        self.browse = Button("Search the library", self.open_library, kind="icon", icon="search")
        self.open = Button("Open a folder or file", kind="icon", icon="folder")
        menu = QMenu(self.open)
        menu.addAction("Open a folder…", self.open_folder)
        menu.addAction("Open a file…", self._open_file)
        self.open.setMenu(menu)
        self.family, self.figures = Line(style="strong", tone="text"), Line()
        self._warnings = Line(tone="warning")
        self.on_disk = Line()
        lines = column(self.family, self.figures, self.on_disk, self._warnings, spacing=1)
        self._summary = frame(lines)

        self.task, self.draft = Choice(), Choice()
        self.pooling, self.adapter = Choice(), Choice()
        self.adapter.edited.connect(partial(self._choose_companion, "adapter", "an adapter"))
        self.draft.edited.connect(partial(self._choose_companion, "draft", "a draft"))
        fields = (
            (self.form.add("task", self.task), 7),
            (self.form.add("pooling", self.pooling), 7),
            (self.form.add("draft", self.draft, bound=False), 5),
            (self.form.add("adapter", self.adapter, bound=False), 5),
        )
        source = row((self.address, 1), self.browse, self.open, spacing=5)
        self.arrange((self.tensors,), source, self._summary, self.notice, row(*fields, spacing=6))

    @cached_property
    def library(self) -> LibraryDialog:
        return LibraryDialog(self, self.session)

    @cached_property
    def tensors_dialog(self) -> TensorsDialog:
        return TensorsDialog(self, self.session)

    @cached_property
    def file_choice(self) -> FileChoiceDialog:
        return FileChoiceDialog(self, self.session)

    def choose(self, model: str) -> None:
        if model.strip():
            self.session.edit(model=model)
        else:
            self.refresh()

    def open_library(self) -> None:
        self.library.ask("Choose a model", self.choose, sets_format=True)

    def open_folder(self) -> None:
        mode = QFileDialog.FileMode.Directory
        ask_engine_path(self, self.session, "Open a model folder", mode, self.choose)

    def refresh(self) -> None:
        state = self.session.state
        settings, preview = state.settings, state.preview
        self.mark_changes(MODEL_SETTINGS)
        self.address.set_value(settings.model)
        self._show_failure(failure_among(state, MODEL_SETTINGS))
        self._summary.setVisible(state.refusal is None)
        set_available(self.tensors, "" if preview else "The model has not been read yet.")
        if preview:
            self._show_summary(preview.summary, preview.download_bytes)
        else:
            self.family.show_text("Reading the model's headers…" if state.is_planning else "")
            self.figures.show_text("")

        note = preview.review.disk_note if preview else ""
        self.on_disk.setVisible(bool(note))
        self.on_disk.show_text(note, detail=note)
        warnings = preview.warnings if preview else ()
        self._warnings.setVisible(bool(warnings))
        self._warnings.show_text(" ".join(warnings), detail="\n".join(warnings))

        task = preview.summary.task if preview else settings.task
        self.task.set_options(options_of("task", preview and settings.task == "auto" and task))
        pooling = preview and settings.pooling == "auto" and preview.pooling
        self.pooling.set_options(options_of("pooling", pooling))
        drafts = [Option(None, "Off"), Option("lookup", "Lookup in the prompt")]
        if settings.draft == "mtp" or (preview and preview.summary.has_mtp):
            drafts.append(Option("mtp", "The model's MTP layer"))
        if settings.draft not in (None, "lookup", "mtp"):
            drafts.append(Option(settings.draft, short_name(settings.draft or "")))
        self.draft.set_options([*drafts, Option(_ANOTHER_MODEL, "A smaller model or draft head…")])
        adapters = [Option(None, "None")]
        if settings.adapter:
            adapters.append(Option(settings.adapter, short_name(settings.adapter)))
        self.adapter.set_options([*adapters, Option(_ANOTHER_MODEL, "A LoRA adapter…")])
        self.form.show("adapter", settings.adapter)
        can_draft = task in ("auto", "generate") or settings.draft
        self.form.show("task", settings.task, why="Auto follows the architecture's name.")
        self.form.show("pooling", settings.pooling, why="Auto follows the model's files.")
        self.form.show("draft", settings.draft, "" if can_draft else "Only generation can draft.")
        self.form.fields["pooling"].setVisible(task == "embed")
        self.form.fields["draft"].setVisible(task != "embed" or bool(settings.draft))

    def _show_failure(self, failure: Failed | None) -> None:
        if failure and (choices := failure.choices):
            sizes = sorted(choice.size_bytes for choice in choices)
            self.notice.report(
                f"It holds {len(choices)} models",
                f"From {format_bytes(sizes[0])} to {format_bytes(sizes[-1])}",
                tone="warning",
                action=("Choose…", lambda: self.file_choice.ask(choices)),
                closable=False,
            )
        else:
            show_failure(self.notice, failure, self.session)

    def _show_summary(self, summary: ModelSummary, download_bytes: int) -> None:
        is_sparse = summary.active_parameters < 0.99 * summary.parameters
        size = f"{large_count(summary.parameters)} parameters"
        active = f"{large_count(summary.active_parameters)} active" if is_sparse else ""
        download = f"{format_bytes(download_bytes)} to download" if download_bytes else ""
        headline = joined(summary.family, size, active, download)
        self.family.show_text(headline, detail=joined(summary.architecture, size, active, download))
        self.figures.show_text(
            joined(
                counted(summary.layers, "layer"),
                f"{counted(summary.heads, 'head')} ({summary.kv_heads} KV)",
                f"{summary.active_experts} of {summary.experts} experts" if summary.experts else "",
                f"context {summary.context:,}",
            )
        )

    def _open_file(self) -> None:
        mode = QFileDialog.FileMode.ExistingFile
        ask_engine_path(self, self.session, "Open a model file", mode, self.choose)

    def _choose_companion(self, setting: str, noun: str, value: object) -> None:
        if value is _ANOTHER_MODEL:
            self.refresh()
            self.library.ask(f"Choose {noun}", lambda found: self.session.edit(**{setting: found}))
        else:
            self.session.edit(**{setting: value})
