"""The window: it arranges the parts, and remembers how they were left."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QByteArray, QSize, Qt
from PySide6.QtGui import QCloseEvent
from PySide6.QtWidgets import QDialog, QMainWindow, QSplitter, QTabWidget

from numadeck.errors import StorageError
from numadeck.protocol.remote import Remote
from numadeck.settings import Settings
from numadeck_gui.charts.dashboard import Dashboard
from numadeck_gui.link.session import Session
from numadeck_gui.link.silence import SilenceNotice
from numadeck_gui.link.watch import ActivityWatch
from numadeck_gui.panels.device import DevicePanel
from numadeck_gui.panels.model import ModelPanel
from numadeck_gui.panels.quantization import QuantizationPanel
from numadeck_gui.shell import theme
from numadeck_gui.shell.banner import Banner
from numadeck_gui.shell.footer import Footer
from numadeck_gui.shell.garbage import collect_only_on_this_thread
from numadeck_gui.shell.preferences import Preferences
from numadeck_gui.shell.preferences_file import PreferencesFile
from numadeck_gui.shell.shortcuts import Shortcuts
from numadeck_gui.shell.toolbar import Toolbar
from numadeck_gui.timers import single_shot
from numadeck_gui.views.log import LogView
from numadeck_gui.views.placement import PlacementView
from numadeck_gui.views.serve import ServeView
from numadeck_gui.views.tasks import TaskTab
from numadeck_gui.widgets.controls import Button, commit_typing
from numadeck_gui.widgets.layout import STRETCH, column, frame, rule, scrolled
from numadeck_gui.widgets.notice import Notice
from numadeck_gui.widgets.text import tip
from numadeck_gui.workbench.parts import Workbench

_SAVE_DELAY_MS = 500
_FIRST_SIZE = QSize(1500, 940)
_FRAME = QSize(16, 48)  # At most. The window manager adds it only once the window shows.


def open_window(settings: Settings | None = None, host: Remote | None = None) -> "Window":
    """Show a window as it was last left. Its engine runs here, or on `host`."""
    collect_only_on_this_thread()
    file, problem = PreferencesFile(), None
    try:
        preferences = file.read()
    except StorageError as error:
        preferences, problem = Preferences(), error
    preferences.visit(host)
    if settings:
        kept = preferences.of(host)
        kept.settings, kept.untuned = settings, None
    window = Window(Session(preferences, file, host))
    if problem:
        window.session.warn(str(problem))
    elif settings:
        window.session.save_preferences()  # Later, they would undo another window's newer ones.
    window.show()
    return window


class Window(QMainWindow):
    def __init__(self, session: Session) -> None:
        theme.apply(session.preferences.theme)
        super().__init__()
        self.session = session
        self.setWindowIcon(theme.logo())
        self.toolbar, self.banner, self.footer = Toolbar(session), Banner(session), Footer(session)
        self.silence = SilenceNotice(session)
        self.device, self.model = DevicePanel(session), ModelPanel(session)
        self.quantization = QuantizationPanel(session)
        self.dashboard, watch = Dashboard(session), ActivityWatch(session)
        self.tasks, self.placement = TaskTab(session), PlacementView(session, watch)
        self.serve = ServeView(session)
        self.log = LogView(session)
        self.tabs = QTabWidget()
        self.room = Button("More room", self._switch_room, kind="link")
        self.room.setToolTip(tip("Give the chat the charts' room, or bring them back (Ctrl+M)"))
        self.workbench = Workbench(session, watch, self, self.tabs, self.toolbar.profile, self.room)
        for view, title in (
            (self.tasks, "Chat"),
            (self.placement, "Placement"),
            *((page, title) for title, page in self.workbench.pages.items()),
            (self.serve, "Serve"),
            (self.log, "Log"),
        ):
            self.tabs.addTab(view, title)
        self.tasks.retitled.connect(self._offer_task)
        conversions = self.quantization.all_conversions
        conversions.clicked.connect(lambda: self.model.tensors_dialog.present_conversions())
        self.toolbar.switch_theme.clicked.connect(self.switch_theme)
        self._arrange()
        self._add_shortcuts()
        self.tabs.currentChanged.connect(self._share_room)
        self.placement.crowding_changed.connect(
            self._share_room, Qt.ConnectionType.QueuedConnection
        )
        self._restore()
        self._share_room()
        self._save_timer = single_shot(self, _SAVE_DELAY_MS, self._save)
        session.preferences_changed.connect(self._save_soon)
        session.changed.connect(self._refresh)
        self._refresh()
        self.toolbar.load.setFocus()

    def switch_theme(self) -> None:
        preferences = self.session.preferences
        preferences.theme = "light" if preferences.theme == "dark" else "dark"
        self.session.preferences_changed.emit()
        theme.apply(preferences.theme)
        self._refresh()
        self.placement.refresh()

    def closeEvent(self, event: QCloseEvent) -> None:
        """The window goes at once; the worker's thread ends the engine, and `main` joins it."""
        commit_typing(self)
        self._save_timer.stop()
        self.tasks.chat.shut()
        self._save()
        self.session.close()
        self.workbench.disk.close()
        for dialog in self.findChildren(QDialog):
            dialog.close()

    def _arrange(self) -> None:
        # The frames are nested while empty: a widget is styled anew, with all that is in it, each
        # time that it or a frame around it gets a parent.
        side, card = column(), column()
        self._rows = QSplitter(Qt.Orientation.Vertical, handleWidth=10)
        main = column((self._rows, 1), spacing=10, margins=(12, 12, 12, 12))
        self._columns = QSplitter(handleWidth=1, childrenCollapsible=False)
        self._columns.addWidget(side_frame := frame(side, "sidebar"))
        side_frame.setMinimumWidth(350)
        self._columns.addWidget(frame(main))
        self._columns.setStretchFactor(1, 1)
        self._columns.setSizes([392, 900])
        body = column(self.toolbar, (self._columns, 1), spacing=0)
        self.setCentralWidget(frame(body))

        # Tab follows this order.
        panels = self.device, rule(), self.model, rule(), self.quantization
        self.sidebar = scrolled(column(*panels, STRETCH, spacing=0))
        side.addWidget(self.sidebar)
        main.insertWidget(0, self.dashboard.strip)
        main.insertWidget(0, self.banner)
        main.insertWidget(0, self.silence)
        self._rows.addWidget(self.dashboard)
        self._rows.addWidget(frame(card, "card"))
        card.addWidget(self.tabs)
        body.addWidget(self.footer)
        self._rows.setCollapsible(1, False)
        self._rows.setStretchFactor(0, 1)
        self._rows.setStretchFactor(1, 1)
        self._rows.setSizes([4100, 5900])

    def _add_shortcuts(self) -> None:
        chat = self.tasks.chat
        shortcuts: dict[str, Callable[[], object]] = {
            "Ctrl+L": self.toolbar.press_load,
            "Ctrl+U": self.toolbar.unload.click,
            "Esc": self.toolbar.cancel.click,
            "Ctrl+K": self.model.open_library,
            "Ctrl+O": self.model.open_folder,
            "Ctrl+I": self.model.tensors.click,
            "Ctrl+,": self.device.more.click,
            "Ctrl+N": partial(self._in_chat, chat.new_chat.click),
            "Ctrl+Shift+N": partial(self._in_chat, chat.shelf.temporary.click),
            "Ctrl+F": partial(self._in_chat, chat.search),
            "Ctrl+M": partial(self._in_chat, self._switch_room),
            "Ctrl+E": self.toolbar.export.click,
            "Ctrl+R": self.toolbar.machine.click,
        }
        shortcuts |= self.workbench.shortcuts
        tabs = range(self.tabs.count())
        shortcuts |= {f"Ctrl+{at + 1}": partial(self._show_tab, at) for at in tabs}
        Shortcuts(self, shortcuts, everywhere={"Ctrl+T": self.switch_theme, "Ctrl+Q": self.close})

    def _in_chat(self, action: Callable[[], object]) -> None:
        """A chat is never changed out of sight."""
        if self.tasks.view is self.tasks.chat:
            self._show_tab(0)
            action()

    def _switch_room(self) -> None:
        self.session.preferences.has_roomy_chat ^= True
        self.session.preferences_changed.emit()
        self._share_room()

    def _share_room(self) -> None:
        """The workbench's charts need the dashboard's room, and so do several rows of nodes."""
        tab = self.tabs.currentWidget()
        is_crowded = tab is self.placement and self.placement.is_crowded
        is_roomy = tab is self.tasks and self.session.preferences.has_roomy_chat
        self.room.setVisible(tab is self.tasks)
        self.room.relabel("Show the charts" if is_roomy else "More room")
        self.dashboard.strip.setVisible(is_roomy)
        self.dashboard.setHidden(is_roomy or is_crowded or tab in self.workbench.pages.values())

    def _offer_task(self, title: str) -> None:
        """A model has loaded, so typing goes to its prompt unless a setting is being edited."""
        self.tabs.setTabText(0, title)
        focused = self.focusWidget()
        if self.tasks.isVisible() and not (focused and self.sidebar.isAncestorOf(focused)):
            self.tasks.view.composer.setFocus()

    def _show_tab(self, at: int) -> None:
        self.tabs.setCurrentIndex(at)
        (self.tasks.view.composer if at == 0 else self.tabs).setFocus()

    def _refresh(self) -> None:
        remote = self.session.state.remote
        self.setWindowTitle(f"numadeck on {remote.label}" if remote else "numadeck")
        for panel in (self.device, self.model, self.quantization):
            panel.refresh()
        if self.session.state.ended:
            for notice in self.tabs.findChildren(Notice):
                if notice.cause.text() == self.banner.cause.text():
                    notice.hide()  # The banner says it too, and goes when the engine is back.

    def _restore(self) -> None:
        preferences = self.session.preferences
        saved = {name: QByteArray(value) for name, value in preferences.layout.items()}
        if not self.restoreGeometry(saved.get("window", QByteArray())):
            room = self.screen().availableSize() - _FRAME
            self.resize(room.boundedTo(_FIRST_SIZE))
            if self.size() != _FIRST_SIZE:
                self.setWindowState(Qt.WindowState.WindowMaximized)
        for name, splitter in (("rows", self._rows), ("columns", self._columns)):
            splitter.restoreState(saved.get(name, QByteArray()))
        titles = [self.tabs.tabText(at) for at in range(self.tabs.count())]
        self.tabs.setCurrentIndex(titles.index(preferences.tab) if preferences.tab in titles else 0)

    def _save_soon(self) -> None:
        if not self._save_timer.isActive():
            self._save_timer.start()

    def _save(self) -> None:
        preferences = self.session.preferences
        preferences.tab = self.tabs.tabText(self.tabs.currentIndex())
        states = self.saveGeometry(), self._rows.saveState(), self._columns.saveState()
        layout = (bytes(state.data()) for state in states)
        preferences.layout = dict(zip(("window", "rows", "columns"), layout, strict=True))
        self.session.save_preferences()
