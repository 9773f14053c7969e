"""Writes the loaded model as a GGUF file."""

from PySide6.QtWidgets import QCheckBox, QFileDialog, QLayout, QWidget

from numadeck.protocol.commands import Export
from numadeck.protocol.events import Exported, Failed
from numadeck.protocol.export_report import export_obstacle
from numadeck.units import format_bytes
from numadeck_gui.formatting import counted, joined
from numadeck_gui.link.requests import was_cancelled
from numadeck_gui.link.session import Session
from numadeck_gui.model.state import State, machine_name
from numadeck_gui.shell.footer import Footer
from numadeck_gui.widgets.controls import Button, Entry, Field, set_available
from numadeck_gui.widgets.dialog import Dialog, ask_for_path
from numadeck_gui.widgets.layout import STRETCH, column, row
from numadeck_gui.widgets.notice import Notice
from numadeck_gui.widgets.text import Label


def reason_against_export(state: State) -> str:
    if state.model is None or state.is_loading:
        return "Load a model first."
    return export_obstacle(state.model.preview) or ""


class ExportDialog(Dialog):
    """Closing it lets the export go on, in the window's footer."""

    def __init__(self, parent: QWidget, session: Session) -> None:
        super().__init__(parent, "Export to GGUF")
        self._session = session
        self._running: int | None = None
        self._suggestion = ""
        self.path = Entry()
        self._field = Field("File", self.path)
        self.browse = Button("Choose where to save", self._browse, kind="icon", icon="folder")
        self.overwrite = QCheckBox("Replace the file if it exists")
        self.progress = Footer(session)
        self.progress.setObjectName("inset")
        self.progress.bar.setFixedWidth(120)
        self.progress.amount.setMinimumWidth(300)
        self.outcome, self.notices = Label(wrap=True), Label(tone="warning", wrap=True)
        self.notice = Notice()
        self.export = Button("Export", self._export, kind="primary", icon="gguf-export")
        self.path.returnPressed.connect(self.export.click)
        self.cancel = Button("Cancel", lambda: session.requests.cancel(self._running), icon="stop")
        target = row((self._field, 1), column(STRETCH, self.browse), spacing=5)
        body = column(
            target, self.overwrite, self.progress, self.notice, self.outcome, self.notices
        )
        body.addStrut(640)
        self.arrange(body, STRETCH, self.export, self.cancel)
        if layout := self.layout():
            layout.setSizeConstraint(QLayout.SizeConstraint.SetFixedSize)
        self.follow(session.changed)

    def refresh(self) -> None:
        state, is_running = self._session.state, self._running is not None
        if reason := reason_against_export(state):
            self.subtitle.show_text(reason, "warning")
        else:
            self.subtitle.show_text(
                f"{state.model_name} as {state.model_format}, as it is loaded, for llama.cpp",
                "muted",
            )
            self._suggest(state)
        self._field.caption.show_text(f"File on {machine_name(state.remote)}")
        busy = "The export is running." if is_running else ""
        set_available(self.export, reason)
        set_available(self.browse, busy, "Choose where to save")
        set_available(self.overwrite, busy)
        self.path.setReadOnly(is_running)
        self.browse.setVisible(state.remote is None)
        self.export.setVisible(not is_running)
        self.cancel.setVisible(is_running)
        self.progress.setVisible(is_running)
        for label in (self.outcome, self.notices):
            label.setVisible(bool(label.text()))

    def _suggest(self, state: State) -> None:
        name = state.model_name.removesuffix(".gguf")
        suggestion = f"~/{name}-{'mixed' if '+' in state.model_format else state.model_format}.gguf"
        if self.path.text() in ("", self._suggestion) and self._running is None:
            self.path.setText(suggestion)
            self._suggestion = suggestion

    def _browse(self) -> None:
        name = self.path.text().removeprefix("~/")
        ask_for_path(self, "Export to GGUF", QFileDialog.FileMode.AnyFile, self._export_to, name)

    def _export_to(self, path: str) -> None:
        self.path.setText(path)
        self._send(Export(path, overwrite=True))  # The file dialog has asked about replacing.

    def _export(self) -> None:
        if path := self.path.text().strip():
            self._send(Export(path, self.overwrite.isChecked()))

    def _send(self, command: Export) -> None:
        if self._running is None:
            self.notice.hide()
            self.outcome.clear()
            self.notices.clear()
            self._running = self._session.send(
                command, self._exported, title="Exporting", on_failure=self._failed
            )
            self.refresh()

    def _exported(self, event: Exported) -> None:
        report, self._running = event.report, None
        wrote = f"Wrote {report.path} ({format_bytes(report.size_bytes)})"
        types = ", ".join(f"{count:,} {name}" for name, count in report.types.items())
        self.outcome.setText(f"{wrote}\n{joined(counted(report.tensors, 'tensor'), types)}")
        self.outcome.set_tone("good")
        self.notices.setText("\n".join(report.notices))
        self._session.log(wrote)
        self.refresh()

    def _failed(self, failure: Failed) -> None:
        self._running = None
        if was_cancelled(failure):
            self.outcome.setText("Cancelled. No file was left.")
            self.outcome.set_tone("muted")
        elif self.isVisible():
            self.notice.report_error(failure)
        else:
            self._session.failed.emit(failure)
        self.refresh()
