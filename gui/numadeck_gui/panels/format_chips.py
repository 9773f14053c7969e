"""The formats to choose from: a few that suit most people, and the rest behind a link."""

from msgspec.structs import astuple

from numadeck.formats import FORMATS
from numadeck.protocol.figures import rough_rate
from numadeck.protocol.reports import FormatOption
from numadeck.units import format_bytes
from numadeck_gui.formatting import joined
from numadeck_gui.link.session import Session
from numadeck_gui.panels.form import auto_text, chosen, explain
from numadeck_gui.widgets.chips import ChipGrid, Face
from numadeck_gui.widgets.controls import Button

RECOMMENDED = ("q8_0", "q5_k", "q4_k", "q4_0")
_LARGEST_FIRST = [name for name, row in reversed(FORMATS.items()) if row.is_quant]
_AUTO = "A quantized source keeps its formats; otherwise q8_0 on the native backend."


class FormatChips(ChipGrid):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.chosen.connect(self._choose)
        self.toggle = Button("All formats", kind="link")
        self.toggle.setCheckable(True)
        self.toggle.toggled.connect(self.refresh)
        session.placement_changed.connect(self.refresh)  # The bandwidth may be new.

    def refresh(self) -> None:
        quant, shows_all = self._session.state.settings.quant, self.toggle.isChecked()
        self.toggle.setText("Fewer" if shows_all else "All formats")
        names = [each for each in _LARGEST_FIRST if shows_all or each in (*RECOMMENDED, quant)]
        auto = self._face("auto")._replace(span=3 - len(names) % 3)
        self.show_faces([auto, *map(self._face, names)], columns=3)

    def _choose(self, quant: str) -> None:
        is_mixed = quant == "auto" and self._session.state.settings.weight_budget
        keeps = is_mixed or can_refine(quant)
        cleared = {} if keeps else {"calibrate": False, "weight_budget": None}
        self._session.edit(quant=quant, **cleared)

    def _face(self, name: str) -> Face:
        state = self._session.state
        quant, review = state.settings.quant, state.preview.review if state.preview else None
        if name == "auto":
            choice = review.choices["quant"] if review and quant == "auto" else None
            value = chosen(choice, quant)
            title = auto_text("mixed" if value.count("+") > 1 else value)
            hint = explain(choice) or _AUTO
        else:
            title, hint = name, FORMATS[name].description
        options = {each.quant: each for each in review.formats} if review else {}
        if name not in options:
            return Face(name, title, "–", hint, checked=name == quant)
        option = options[name]
        verdict = "fits" if option.fits else "does not fit"
        hint += f"\nPeaks at {format_bytes(option.peak_bytes)}, which {verdict}."
        speed = ""
        if option.estimate and state.preview and state.preview.summary.task == "generate":
            speed, prefill = map(rough_rate, astuple(option.estimate))
            hint += f"\nEstimated, not measured: {speed} tokens a second, and {prefill} in prefill."
        elif ceiling := self._ceiling(option):
            speed = f"≤{ceiling}"
            hint += f"\nEstimated from memory bandwidth: at most {ceiling} tokens a second."
        detail = joined(format_bytes(option.weight_bytes), speed and f"{speed}/s")
        return Face(name, title, detail, hint, checked=name == quant, fits=option.fits)

    def _ceiling(self, option: FormatOption) -> str:
        state = self._session.state
        if not (state.preview and (ceiling := state.ceiling_of(state.preview))):
            return ""
        traffic = state.preview.review.traffic
        read = traffic.weight_bytes + traffic.cache_bytes
        speed = ceiling.tokens_per_second * read / (option.token_bytes + traffic.cache_bytes)
        return f"{speed:,.0f}" if speed >= 10 else f"{speed:.1f}"


def can_refine(quant: str) -> bool:
    """Whether calibration and a budget act on it."""
    return quant in FORMATS and bool(FORMATS[quant].error)
