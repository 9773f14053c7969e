"""From each tensor on disk to its role and format, and what the conversions cost."""

from math import prod

from PySide6.QtWidgets import QLineEdit, QTabWidget, QWidget

from numadeck.protocol.preview import Preview
from numadeck.units import format_bytes
from numadeck_gui.formatting import byte_change, counted, joined
from numadeck_gui.link.session import Session
from numadeck_gui.widgets.dialog import Dialog
from numadeck_gui.widgets.layout import column, frame
from numadeck_gui.widgets.table import Figure, Row, Table

_TENSOR_HEADERS = ("Tensor on disk", "Role", "Shape", "On disk", "In memory", "Store")
_CONVERSION_HEADERS = ("Roles", "On disk", "In memory", "Change", "Before", "After", "Cost")


class TensorsDialog(Dialog):
    def __init__(self, parent: QWidget, session: Session) -> None:
        super().__init__(parent, "Tensors")
        self._state = session.state
        self._shown: Preview | None = None
        self.search = QLineEdit(placeholderText="Search by name, role or format")
        self.search.setAccessibleName("Search the tensors")
        self.table, self.conversions = Table("Tensors"), Table("Conversions")
        self.search.textChanged.connect(self.table.search)
        tabs = self._tabs = QTabWidget()
        tabs.addTab(frame(column(self.search, self.table, margins=(0, 10, 0, 0))), "Mapping")
        tabs.addTab(frame(column(self.conversions, margins=(0, 10, 0, 0))), "Conversions")
        self.arrange(column(tabs))
        self.resize(1000, 580)
        self.follow(session.changed)

    def present_conversions(self) -> None:
        self._tabs.setCurrentIndex(1)
        self.present()

    def refresh(self) -> None:
        if (preview := self._state.preview) is self._shown:
            return
        self._shown = preview
        self.table.show_rows(_TENSOR_HEADERS, _tensor_rows(preview) if preview else [])
        self.conversions.show_rows(
            _CONVERSION_HEADERS, _conversion_rows(preview) if preview else []
        )
        self.subtitle.show_text(_summary(preview) if preview else "The model has not been read.")


def _summary(preview: Preview) -> str:
    summary = preview.summary
    return joined(
        summary.architecture,
        counted(len(preview.tensors), "tensor"),
        f"width {summary.hidden_size:,}",
        f"vocabulary {summary.vocabulary:,}",
        summary.expert_storage and f"experts stored {summary.expert_storage}",
    )


def _tensor_rows(preview: Preview) -> list[Row]:
    return [
        (
            tensor.tensor,
            ", ".join(dict.fromkeys(tensor.roles)) or "not used",
            Figure(prod(tensor.shape), " × ".join(map(str, tensor.shape))),
            tensor.encoding,
            formats,
            stores,
        )
        for tensor, formats, stores in preview.destinations()
    ]


def _conversion_rows(preview: Preview) -> list[Row]:
    return [
        (
            ", ".join(each.roles),
            each.source_encoding,
            each.format,
            each.kind,
            *(Figure(size, format_bytes(size)) for size in (each.source_bytes, each.planned_bytes)),
            Figure(growth := each.planned_bytes - each.source_bytes, byte_change(growth)),
        )
        for each in preview.review.conversions
    ]
