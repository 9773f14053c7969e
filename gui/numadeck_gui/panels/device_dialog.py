"""The device settings that are seldom needed."""

from PySide6.QtWidgets import QTabWidget, QWidget

from numadeck_gui.link.session import Session
from numadeck_gui.panels.accelerator_page import AcceleratorPage
from numadeck_gui.panels.backend_page import BackendPage
from numadeck_gui.panels.form import DEVICE_SETTINGS, failure_among, show_failure
from numadeck_gui.panels.hosts_page import HostsPage
from numadeck_gui.panels.numa_page import NumaPage
from numadeck_gui.widgets.advice import AdviceList
from numadeck_gui.widgets.dialog import Dialog
from numadeck_gui.widgets.layout import STRETCH, column, scrolled
from numadeck_gui.widgets.notice import Notice

_MARGINS = (0, 14, 0, 0)


class DeviceDialog(Dialog):
    def __init__(self, parent: QWidget, session: Session) -> None:
        super().__init__(parent, "Advanced device settings", "They take effect with the next load.")
        self._session, self._state = session, session.state
        self.backend, self.numa = BackendPage(session), NumaPage(session)
        self.accelerators, self.advice = AcceleratorPage(session), AdviceList()
        self.hosts, self.notice = HostsPage(session), Notice()
        self.tabs = QTabWidget()
        pages = {
            "Backend": self.backend,
            "NUMA": self.numa,
            "Devices": self.accelerators,
            "Machines": self.hosts,
        }
        for title, page in pages.items():
            self.tabs.addTab(scrolled(column(page, margins=_MARGINS)), title)
        self.tabs.addTab(scrolled(column(self.advice, STRETCH, margins=_MARGINS)), "Advice")
        self.arrange(column((self.tabs, 1), self.notice))
        self.resize(860, 630)
        self.follow(session.changed)

    def refresh(self) -> None:
        for page in (self.backend, self.numa, self.accelerators, self.hosts):
            page.refresh()
        self.advice.show_advice(self._state.advice)
        show_failure(self.notice, failure_among(self._state, DEVICE_SETTINGS), self._session)

    def present_advice(self) -> None:
        self.tabs.setCurrentIndex(self.tabs.count() - 1)
        self.present()
