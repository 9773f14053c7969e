"""Moves the engine to another machine, or back to this one."""

from functools import partial

from PySide6.QtWidgets import QLayout, QWidget

from numadeck.errors import SettingsError
from numadeck.protocol.events import EngineEnded, Event, Ready
from numadeck.protocol.remote import Remote, parse_remote
from numadeck_gui.link.session import Session
from numadeck_gui.link.worker import Worker
from numadeck_gui.model.state import machine_name
from numadeck_gui.widgets.controls import Button, Entry, Field, set_available
from numadeck_gui.widgets.dialog import Dialog
from numadeck_gui.widgets.layout import STRETCH, clear, column, frame, row
from numadeck_gui.widgets.notice import Notice
from numadeck_gui.widgets.text import Label, Line

_MOST_RECENT = 4


class ConnectDialog(Dialog):
    """The present engine goes on until the new one has answered, so a typing error is free."""

    def __init__(self, parent: QWidget, session: Session) -> None:
        super().__init__(parent, "Connect to a machine")
        self._session = session
        self._attempt: tuple[Worker, Remote | None] | None = None
        self.address = Entry("user@host, user@host:port or an ssh alias")
        self.program = Entry("numadeck")
        for entry in (self.address, self.program):
            entry.returnPressed.connect(self._connect)
        fields = row(
            (Field("Machine", self.address), 3),
            (Field("numadeck's path there", self.program, "Such as ~/venv/bin/numadeck."), 2),
        )
        self._recent = column(spacing=0)
        note = (
            "The engine starts there through ssh, which needs your key or agent, and the same "
            "version of numadeck. The loaded model and its server end once the machine answers. "
            "The chat stays."
        )
        self.notice = Notice()
        self.back = Button("Back to this machine", partial(self._try, None))
        self.go = Button("Connect", self._connect, kind="primary")
        words = Label(note, "small", "muted", wrap=True)
        words.setFixedWidth(580)
        body = column(fields, self._recent, words, self.notice)
        self.arrange(body, self.back, STRETCH, self.go)
        if layout := self.layout():
            layout.setSizeConstraint(QLayout.SizeConstraint.SetFixedSize)
        self.finished.connect(self._give_up)

    def present(self) -> None:
        clear(self._recent)
        known = list(self._session.preferences.remotes.items())[::-1][:_MOST_RECENT]
        last: QWidget = self.program
        for label, kept in known:
            use = Button("Connect", partial(self._connect_to, label, kept.program), kind="link")
            use.setAccessibleName(f"Connect to {label}")
            self._recent.addWidget(frame(row((Line(label, "body", "text"), 1), use)))
            self.setTabOrder(last, last := use)
        self.notice.hide()
        self.address.setFocus()
        super().present()

    def refresh(self) -> None:
        remote = self._session.state.remote
        self.back.setVisible(remote is not None)
        if self._attempt:
            self.subtitle.show_text(f"Connecting to {machine_name(self._attempt[1])}…", "warning")
        else:
            self.subtitle.show_text(f"The engine is on {machine_name(remote)}.", "muted")
        set_available(self.go, "Close this dialog to stop connecting." if self._attempt else "")

    def _connect(self) -> None:
        try:
            self._try(parse_remote(self.address.text(), self.program.text()))
        except SettingsError as error:
            self.notice.report_error(error)

    def _connect_to(self, address: str, program: str) -> None:
        self.address.setText(address)
        self.program.setText(program)
        self._connect()

    def _try(self, remote: Remote | None) -> None:
        self._give_up()
        self.notice.hide()
        worker = self._session.requests.start_worker(remote, self._hear)
        worker.call(worker.client.start)
        self._attempt = worker, remote
        self.refresh()

    def _hear(self, worker: Worker, events: list[Event]) -> None:
        if self._attempt is None or worker is not self._attempt[0]:
            return
        if ended := next((each for each in events if isinstance(each, EngineEnded)), None):
            self._give_up()
            self.notice.report(ended.cause, ended.remedy)
            self._session.log(f"{ended.cause} {ended.remedy}", "bad")
        elif any(isinstance(each, Ready) for each in events):
            (_, remote), self._attempt = self._attempt, None
            self._session.move(remote, worker)
            self.accept()

    def _give_up(self) -> None:
        if self._attempt:
            self._attempt[0].stop()
            self._attempt = None
            self.refresh()
