"""The nodes at work, beside the experts if the model has any."""

from PySide6.QtGui import QHideEvent, QShowEvent
from PySide6.QtWidgets import QWidget

from numadeck_gui.link.session import Session
from numadeck_gui.link.watch import ActivityWatch
from numadeck_gui.views.expert_map import ExpertMap
from numadeck_gui.views.machine_view import MachineView
from numadeck_gui.widgets.layout import row


class LiveView(QWidget):
    def __init__(self, session: Session, watch: ActivityWatch) -> None:
        super().__init__()
        self._state, self._watch = session.state, watch
        self.machine, self.experts = MachineView(session.state, watch), ExpertMap(watch)
        self.setLayout(row((self.machine, 1), (self.experts, 1), spacing=12))
        watch.changed.connect(self._refresh)
        self._refresh()

    def set_zoom(self, zoom: float) -> None:
        self.machine.zoom = self.experts.zoom = zoom
        self.update()

    def showEvent(self, event: QShowEvent) -> None:
        self._watch.want(self, True)

    def hideEvent(self, event: QHideEvent) -> None:
        self._watch.want(self, False)

    def _refresh(self) -> None:
        model = self._state.model
        self.experts.setVisible(bool(model and model.preview.summary.experts))
