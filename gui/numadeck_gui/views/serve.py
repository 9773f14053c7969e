"""The HTTP server: where it listens, what it has answered, and how to call it."""

import secrets
from collections.abc import Iterator
from functools import partial
from typing import get_args

from msgspec.structs import replace
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QLineEdit, QPlainTextEdit, QTabBar, QWidget

from numadeck.protocol import events
from numadeck.protocol.commands import Command, StartServer, StopServer
from numadeck.protocol.server_report import ServerOptions, ServerStatus
from numadeck_gui.link.requests import was_cancelled
from numadeck_gui.link.session import Session
from numadeck_gui.model.snippets import Language, Protocol, client_snippet, client_url
from numadeck_gui.shell import theme
from numadeck_gui.views.served_traffic import ServedTraffic
from numadeck_gui.widgets.controls import (
    Button,
    Choice,
    Entry,
    Field,
    Number,
    Option,
    copy_button,
    set_available,
)
from numadeck_gui.widgets.layout import STRETCH, column, frame, row
from numadeck_gui.widgets.menu import Item, MenuButton
from numadeck_gui.widgets.notice import Notice
from numadeck_gui.widgets.text import Label, Line

_LANGUAGES: tuple[Language, ...] = get_args(Language)
_SWITCHES = {
    "library": "Load the library's models and profiles on request",
    "strict_names": "Refuse unknown model names",
    "separate_reasoning": "Never leave reasoning in the text",
}


class ServeView(QWidget):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.status: ServerStatus | None = None
        self._is_switching = False
        saved = session.preferences.server
        self.address = Entry(ServerOptions().address)
        self.address.set_value(saved.address)
        self.port = Number(1, 65535, blank="Any")
        self.port.set_value(saved.port or None)
        self.key = Entry("Optional on loopback")
        self.key.setEchoMode(QLineEdit.EchoMode.Password)
        self._fields = (
            Field("Address", self.address, "0.0.0.0 serves the whole network, and needs a key."),
            Field("Port", self.port, "Left empty, any free port is taken."),
            Field("API key", self.key, "Clients send it as a bearer token. It is never saved."),
        )
        self.new_key = Button("Make a random key", self._make_key, kind="icon", icon="key")
        self.copy_key = copy_button(self.key.text, "Copy the key", kind="icon")
        self.start = Button("Start", self._start, kind="primary", icon="load")
        self.stop = Button("Stop", lambda: self._switch(StopServer()), icon="stop")
        self._light = Label("●", "small")
        self.headline = Line(style="body")
        self.copy_url = copy_button(self._url, "Copy the address", kind="icon")
        self.notice = Notice()
        self.traffic = ServedTraffic()
        self.language = QTabBar(drawBase=False, expanding=False)
        self.language.setAccessibleName("Client language")
        for name in _LANGUAGES:
            self.language.addTab(name)
        self.protocol = Choice(Option(name, name) for name in get_args(Protocol))
        self.protocol.setAccessibleName("Protocol")
        self.protocol.setMaximumWidth(110)
        self.protocol.edited.connect(self.refresh)
        self.more = MenuButton("Options", self._options)
        self.snippet = QPlainTextEdit(readOnly=True, tabChangesFocus=True, undoRedoEnabled=False)
        self.snippet.setAccessibleName("Client code")
        self.snippet.setFont(theme.font("code"))
        self.copy = copy_button(self.snippet.toPlainText)
        self._arrange()
        for control in (self.address, self.port, self.key):
            control.edited.connect(self._edited)
        for entry in (self.address, self.key):
            entry.returnPressed.connect(self.start.click)
        self.language.currentChanged.connect(self.refresh)
        session.changed.connect(self.refresh)
        session.moved.connect(self._lose_server)
        session.requests.noticed.connect(self._notice)
        self.refresh()

    def refresh(self) -> None:
        state, status = self._session.state, self.status
        fixed = "Stop the server to change this." if status else ""
        busy = "Waiting for the engine." if self._is_switching else ""
        for field in self._fields:
            set_available(field.control, fixed or busy, field.hint)
        set_available(self.more, fixed or busy, "Other models, names and reasoning")
        set_available(self.new_key, fixed or busy, "Make a random key")
        set_available(self.copy_key, "" if self.key.text() else "There is no key.", "Copy the key")
        set_available(self.start, "The engine has stopped." if state.ended else "")
        shown, hidden = (self.stop, self.start) if status else (self.start, self.stop)
        shown.show()
        if hidden.hasFocus():
            shown.setFocus()
        hidden.hide()
        self.copy_url.setVisible(status is not None)
        if status is None:
            text = "Starting…" if busy else "Stopped. Start serves the model to other programs."
        elif state.is_silent:
            text = "The engine is not answering"
        else:
            text = f"Serving at {self._url()}" + ("" if status.model else ", without a model")
        self.headline.show_text(text, "text" if status else "muted")
        is_ready = status and status.model and not state.is_silent
        self._light.set_tone("muted" if status is None else "good" if is_ready else "warning")
        self._show_snippet()

    def _arrange(self) -> None:
        for field, width in zip(self._fields, (130, 76, 170), strict=True):
            field.setFixedWidth(width)
        for button in (self.start, self.stop):
            button.setFixedWidth(84)
        buttons = self.new_key, self.copy_key, self.more, self.start, self.stop, 8
        actions = frame(row(*buttons, self._light, (self.headline, 1), self.copy_url, spacing=6))
        controls = row(*self._fields, (actions, 1), spacing=6)
        controls.setAlignment(actions, Qt.AlignmentFlag.AlignBottom)
        client = column(
            row((self.protocol, 100), self.language, STRETCH, self.copy),
            (self.snippet, 1),
            spacing=6,
        )
        body = row((self.traffic, 1), (frame(client), 1), spacing=12)
        self.setLayout(
            column(controls, self.notice, (body, 1), spacing=10, margins=(12, 9, 12, 12))
        )

    def _url(self) -> str:
        return client_url(self.status.url, self._session.state.remote) if self.status else ""

    def _show_snippet(self) -> None:
        state, status, options = self._session.state, self.status, self._session.preferences.server
        preview = state.model.preview if state.model else state.preview
        text = client_snippet(
            _LANGUAGES[self.language.currentIndex()],
            status.url if status else f"http://127.0.0.1:{options.port or ServerOptions().port}/v1",
            (status and status.model) or (preview.name if preview else "model"),
            state.remote,
            keyed=bool(self.key.text()),
            embeds=preview is not None and preview.summary.task == "embed",
            protocol=self.protocol.value,
        )
        set_available(self.copy, "" if status else "Start the server first.", "Copy this code")
        if text != self.snippet.toPlainText():
            self.snippet.setPlainText(text)

    def _options(self) -> Iterator[Item]:
        for name, text in _SWITCHES.items():
            is_on = getattr(self._session.preferences.server, name)
            yield Item(text, partial(self._set, **{name: not is_on}), is_on)

    def _set(self, **values: object) -> None:
        preferences = self._session.preferences
        preferences.server = replace(preferences.server, **values)
        self._session.preferences_changed.emit()
        self.refresh()

    def _make_key(self) -> None:
        self.key.set_value(secrets.token_urlsafe())
        self.refresh()

    def _edited(self) -> None:
        address = self.address.text().strip() or self.address.placeholderText()
        self._set(address=address, port=int(self.port.number() or 0))

    def _start(self) -> None:
        preferences, state = self._session.preferences, self._session.state
        options = replace(preferences.server, api_key=self.key.text().strip())
        self._switch(
            StartServer(options, state.settings, preferences.of(state.remote).model_folders)
        )

    def _switch(self, command: Command) -> None:
        if not self._is_switching:
            self._is_switching = True
            self.notice.hide()
            self._session.send(command, self._switched, on_failure=self._failed)
            self.refresh()

    def _switched(self, event: events.ServerDescribed) -> None:
        self._show_nothing_running()
        self._is_switching, self.status = False, event.status
        if event.status:
            self.traffic.clear()
            self.traffic.show_status(event.status)
            self._session.mark("serve")
        self._session.log(f"Serving at {self._url()}" if event.status else "Stopped serving")
        self.refresh()

    def _failed(self, failure: events.Failed) -> None:
        self._is_switching = False
        if not was_cancelled(failure):
            self.notice.report_error(failure)
        self.refresh()

    def _notice(self, event: events.Event) -> None:
        if isinstance(event, events.ServerChanged) and self.status:
            previous, self.status = self.status, event.status
            self.traffic.show_status(event.status)
            self.traffic.add(event.finished)
            if previous.model != event.status.model:
                self.refresh()
        elif isinstance(event, events.EngineEnded):
            self._lose_server()

    def _show_nothing_running(self) -> None:
        if self.status:
            self.traffic.show_status(
                replace(self.status, running=0, waiting=0, cache=None, models=())
            )

    def _lose_server(self) -> None:
        if self.status:
            self._show_nothing_running()
            self.notice.report(
                "The server ended with its engine.", "Start it again.", tone="warning"
            )
            self.status = None
            self.refresh()
