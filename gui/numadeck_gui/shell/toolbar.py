"""The strip along the top: the main actions, and what is loaded."""

from functools import cached_property

from PySide6.QtCore import QEvent, QObject, Qt
from PySide6.QtGui import QMouseEvent
from PySide6.QtWidgets import QFrame, QLabel

from numadeck.protocol.reports import describe_shards
from numadeck_gui.formatting import counted, joined, short_name
from numadeck_gui.link.session import Session
from numadeck_gui.model.state import State, machine_name
from numadeck_gui.panels.connect import ConnectDialog
from numadeck_gui.panels.export import ExportDialog, reason_against_export
from numadeck_gui.shell import theme
from numadeck_gui.shell.theme import Tone
from numadeck_gui.widgets.controls import Button, commit_typing, set_available
from numadeck_gui.widgets.layout import row
from numadeck_gui.widgets.text import RIGHT, Label, Line


class Toolbar(QFrame):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.setObjectName("toolbar")
        self._session = session
        logo = QLabel()
        logo.setPixmap(theme.logo().pixmap(24))
        self.load = Button("Load", session.load_if_possible, kind="primary", icon="load")
        self.load.installEventFilter(self)
        self.unload = Button("Unload", session.unload, icon="unload")
        self.cancel = Button("Cancel", session.requests.cancel, icon="stop")
        self._light = Label("●", "small")
        self.status = Line(style="body", tone="text")
        self.stale = Line(tone="warning", align=RIGHT)
        self.profile = Button("Profile", icon="profile")
        self.export = Button("Export", lambda: self.export_dialog.present(), icon="gguf-export")
        self.machine = Button("Connect", lambda: self.connect_dialog.present(), icon="machine")
        self.switch_theme = Button("Dark or light theme (Ctrl+T)", kind="icon", icon="theme")
        brand = logo, Label("numadeck", "title"), 14
        actions = self.load, self.unload, self.cancel, 12
        status = self._light, (self.status, 5), (self.stale, 2)
        parts = (
            *brand,
            *actions,
            *status,
            self.profile,
            self.export,
            self.machine,
            self.switch_theme,
        )
        self.setLayout(row(*parts, spacing=7, margins=(14, 8, 12, 8)))
        session.changed.connect(self._refresh)
        session.requests.work_changed.connect(self._refresh)
        self._refresh()

    @cached_property
    def connect_dialog(self) -> ConnectDialog:
        return ConnectDialog(self, self._session)

    @cached_property
    def export_dialog(self) -> ExportDialog:
        return ExportDialog(self, self._session)

    def press_load(self) -> None:
        """What is being typed may be the very remedy for a refusal."""
        commit_typing(self)
        self.load.click()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        """A disabled button swallows its click, so it is caught on the way there."""
        is_click = isinstance(event, QMouseEvent) and event.button() == Qt.MouseButton.LeftButton
        if is_click and not self.load.isEnabled() and event.type() == event.Type.MouseButtonRelease:
            self.press_load()
        return False

    def _refresh(self) -> None:
        state, work = self._session.state, self._session.requests.work
        loading = "A model is loading." if state.is_loading else ""
        set_available(self.load, self._session.obstacle_to_load, "Load these settings (Ctrl+L)")
        nothing = "" if state.model else "No model is loaded."
        set_available(self.unload, loading or nothing, "Free the model's memory (Ctrl+U)")
        set_available(self.cancel, "" if work else "Nothing is running.", "Stop the work (Esc)")
        set_available(self.export, reason_against_export(state), "Save it as GGUF (Ctrl+E)")
        self.machine.setText(f" {state.remote.label[:32] if state.remote else 'Connect'}")
        where = f"The engine is on {machine_name(state.remote)}. Choose a machine (Ctrl+R)"
        set_available(self.machine, "", where)
        text, tone = _status(state)
        self.status.show_text(text, "text" if state.model or state.is_loading else "muted")
        self._light.set_tone(tone)
        is_stale = state.changed and not self._session.obstacle_to_load
        self.stale.setVisible(bool(is_stale))
        self.stale.show_text("Load again to apply the changes" if is_stale else "")


def _status(state: State) -> tuple[str, Tone]:
    if state.ended:
        return "Not connected" if state.remote else "The engine has stopped", "bad"
    if state.remote and state.machine is None:
        return f"Connecting to {state.remote.label}…", "warning"
    if state.is_silent:
        return "The engine is not answering", "warning"
    if state.lost:
        return "A host was lost", "bad"
    if state.is_loading:
        return f"Loading {short_name((state.incoming or state).settings.model)}…", "warning"
    if state.model is None:
        return "No model loaded", "muted"
    plan = state.model.preview.review.plan
    where, shards = f"{plan.device.upper()}, {plan.backend}", plan.shards
    if plan.shares:
        where = (
            f"{plan.own.label.replace('cuda', 'CUDA')} + {counted(len(plan.shares) - 1, 'host')}"
        )
    elif plan.parts:
        where = " + ".join(part.label.replace("cuda", "CUDA") for part in plan.parts)
    elif plan.placed_part:
        threads = counted(sum(len(shard.cpus) for shard in shards), "thread")
        where = joined(f"CPU, {describe_shards(shards)}, {threads}", state.model.facts.isa)
    return joined(state.model_name, state.model_formats, where), "good"
