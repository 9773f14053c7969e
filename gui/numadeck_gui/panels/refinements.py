"""What makes few bits go further: calibration, and a budget for mixing formats."""

import math

from PySide6.QtWidgets import QFileDialog, QWidget

from numadeck.settings import SETTINGS
from numadeck.units import format_bytes
from numadeck_gui.link.session import Session
from numadeck_gui.panels.form import Form, check_box, options_of
from numadeck_gui.panels.format_chips import can_refine
from numadeck_gui.panels.paths import ask_engine_path
from numadeck_gui.widgets.controls import Button, Choice, Entry, Number, set_available
from numadeck_gui.widgets.layout import STRETCH, column, frame, row

_USUAL = "q4_k"  # What calibration chooses, when it would do nothing for the present format.
_MIB = 2**20


class Refinements(QWidget):
    def __init__(self, session: Session, form: Form) -> None:
        super().__init__()
        self._session, self._form = session, form
        self.calibrate = check_box("calibrate")
        self.calibrate.clicked.connect(lambda checked: self._edit(calibrate=checked))
        self.fill = Button("Fill this machine", self._fill, kind="link")
        self.budget = Number(1, 1 << 24, blank="No budget")
        self.budget.setSuffix(" MiB")
        self.budget.setAccessibleName(SETTINGS["weight_budget"].title)
        self.budget.edited.connect(lambda mib: self._edit(weight_budget=mib and mib * _MIB))
        self.method, self.text = Choice(options_of("calibration")), Entry("Bundled")
        self.browse = Button("Choose a sample text", self._ask_for_text, kind="icon", icon="folder")
        self.text_field = form.add("calibration_text", self.text, bound=False)
        self.text.edited.connect(lambda path: session.edit(calibration_text=path or None))
        fields = (form.add("calibration", self.method), 2), (self.text_field, 4)
        self._details = frame(row(*fields, column(STRETCH, self.browse), spacing=6))
        heading = row((self.calibrate, 1), (self.fill, 1), (self.budget, 1), spacing=6)
        self.setLayout(column(heading, self._details, spacing=3))

    def refresh(self) -> None:
        state = self._session.state
        settings, review = state.settings, state.preview.review if state.preview else None
        self.calibrate.setChecked(settings.calibrate)
        self.budget.set_value(settings.weight_budget and round(settings.weight_budget / _MIB))
        self._form.show("calibration", settings.calibration)
        self._form.show("calibration_text", settings.calibration_text)
        self._details.setVisible(settings.calibrate or settings.calibration_text is not None)
        hint = "Choose the best weights that fit in the memory that is free now."
        spread = "With hosts, no machine reads the whole model." if settings.hosts else ""
        set_available(
            self.fill, spread or ("" if review else "The model has not been read yet."), hint
        )
        set_available(self.calibrate, spread, SETTINGS["calibrate"].help)
        set_available(self.budget, spread, SETTINGS["weight_budget"].help)
        sizes = {each.quant: each.weight_bytes for each in review.formats} if review else {}
        if "q4_0" in sizes and settings.weight_budget is None:
            start = sizes[settings.quant if can_refine(settings.quant) else "q4_0"]
            self.budget.start = math.ceil(start / _MIB)
            self.budget.setSingleStep(math.ceil(self.budget.start / 16))

    def _edit(self, **values: object) -> None:
        """Neither acts on 8 bits or more, so asking for one may change the format."""
        settings = self._session.state.settings
        wanted = {"calibrate": settings.calibrate, "weight_budget": settings.weight_budget} | values
        if any(wanted.values()) and not can_refine(settings.quant):
            values["quant"] = "auto" if wanted["weight_budget"] else _USUAL
        self._session.edit(**values)

    def _fill(self) -> None:
        if not (preview := self._session.state.preview):
            return
        if (budget := preview.review.filling_budget) is None:
            self._session.edit(quant="auto", weight_budget=None, calibrate=False)
            self._session.log("There is room for the whole model, so nothing needs mixing")
        else:
            self._session.edit(quant="auto", weight_budget=max(1, budget // _MIB) * _MIB)
            self._session.log(f"This machine has room for {format_bytes(budget)} of weights")

    def _ask_for_text(self) -> None:
        def use(path: str) -> None:
            self._session.edit(calibration_text=path)

        ask_engine_path(self, self._session, "Sample text", QFileDialog.FileMode.ExistingFile, use)
