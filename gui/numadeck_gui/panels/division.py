"""One slider that moves a model from the NUMA nodes to the GPU: first layers, then experts."""

from PySide6.QtCore import QSignalBlocker, Qt
from PySide6.QtWidgets import QSlider, QWidget

from numadeck.protocol.figures import rough_rate
from numadeck.protocol.reports import DivisionOption, DivisionReview
from numadeck.units import format_bytes
from numadeck_gui.formatting import joined
from numadeck_gui.link.session import Session
from numadeck_gui.widgets.controls import Button, set_available
from numadeck_gui.widgets.layout import column, row
from numadeck_gui.widgets.text import Label, Line


class DivisionSlider(QWidget):
    """Every position comes with the plan, so the caption need not wait for the engine."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._review: DivisionReview | None = None
        self.slider, self.caption = QSlider(Qt.Orientation.Horizontal), Line()
        self.slider.setAccessibleName("Share of the model on the GPU")
        self.slider.valueChanged.connect(self._move)
        self.auto = Button(
            "Auto", lambda: session.edit(cpu_experts=None, device_layers=None), kind="link"
        )
        ends = Label("CPU", "small", "muted"), Label("GPU", "small", "muted")
        track = row(ends[0], (self.slider, 1), ends[1], self.auto, spacing=6)
        self.auto.setFixedHeight(18)
        self.setLayout(column(track, self.caption, spacing=0))
        self.hide()

    def refresh(self, about_device: str) -> None:
        state = self._session.state
        self._review = review = state.preview.review.division if state.preview else None
        self.setVisible(review is not None)
        if review is None or state.preview is None:
            return
        settings = state.settings
        is_auto = settings.cpu_experts is None and settings.device_layers is None
        set_available(self.auto, "Auto has chosen this." * is_auto, "As much on the GPU as fits")
        if not (state.is_planning or self.slider.isSliderDown()):
            with QSignalBlocker(self.slider):
                self.slider.setRange(0, len(review.options) - 1)
                self.slider.setValue(_nearest(review))
        if state.is_planning or self.slider.isSliderDown():
            self._describe(
                review, review.options[min(self.slider.value(), len(review.options) - 1)]
            )
            return
        planned, choice = state.preview.review, review.options[_nearest(review)]
        on_gpus = sum(pool.needed_bytes for pool in planned.fit.pools if pool.device)
        estimates = (each.estimate for each in planned.formats if each.quant == settings.quant)
        exact = DivisionOption(
            review.device_layers,
            review.cpu_experts,
            on_gpus or choice.device_bytes,
            choice.host_bytes,
            planned.fit.fits,
            next(estimates, None),
        )
        reasons = [about_device, f"Layers on the GPU: {review.layers_reason}."]
        reasons += [f"Experts on the CPU: {review.experts_reason}."] * bool(review.expert_layers)
        self._describe(review, exact, "\n".join(reasons))

    def _move(self, position: int) -> None:
        if review := self._review:
            option = review.options[position]
            experts = option.cpu_experts if review.expert_layers else None
            self._session.edit(device_layers=option.device_layers, cpu_experts=experts)

    def _describe(self, review: DivisionReview, option: DivisionOption, why: str = "") -> None:
        text = joined(
            review.describe(option.device_layers, option.cpu_experts),
            "fits" if option.fits else "does not fit",
            f"{rough_rate(option.estimate.decode_tps)} tok/s" if option.estimate else "",
        )
        sizes = (
            f"About {format_bytes(option.device_bytes)} on the GPU, "
            f"and {format_bytes(option.host_bytes)} on the nodes."
        )
        speed = (
            "The speed is an estimate."
            if option.estimate
            else "Measure, under Placement, adds an estimate of the speed."
        )
        self.caption.show_text(
            text, "muted" if option.fits else "bad", f"{sizes} {speed}\n{why}".strip()
        )


def _nearest(review: DivisionReview) -> int:
    """Settings can ask for a division that lies between the slider's."""

    def distance(at: int) -> tuple[int, int]:
        option = review.options[at]
        layers = abs(option.device_layers - review.device_layers)
        return layers, abs(option.cpu_experts - review.cpu_experts)

    return min(range(len(review.options)), key=distance)
