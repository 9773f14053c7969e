"""Formats, context, and whether they fit."""

from numadeck.protocol.reports import PlanReview
from numadeck.units import format_bytes
from numadeck_gui.formatting import byte_change, joined
from numadeck_gui.link.session import Session
from numadeck_gui.panels.capacity import CapacityControls
from numadeck_gui.panels.fit_bars import FitBars
from numadeck_gui.panels.form import (
    QUANTIZATION_SETTINGS,
    Panel,
    auto_text,
    check_box,
    chosen,
    count_box,
    explain,
    failure_among,
    options_of,
    show_failure,
)
from numadeck_gui.panels.format_chips import FormatChips
from numadeck_gui.panels.refinements import Refinements
from numadeck_gui.widgets.controls import Button, Choice, set_available
from numadeck_gui.widgets.layout import row
from numadeck_gui.widgets.text import Label, Line


class QuantizationPanel(Panel):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Quantization")
        self.formats = FormatChips(session)
        self.conversions = Line()
        self.all_conversions = Button("Conversions…", kind="link")
        self.head, self.kv = Choice(), Choice()
        self.context = count_box("context", blank="Auto")
        self.context.edited.connect(self._set_context)
        fields = (
            self.form.add("head_quant", self.head),
            self.form.add("kv", self.kv),
            self.form.add("context", self.context, bound=False),
        )
        self.capacity = CapacityControls(session, self.form)
        self.refinements = Refinements(session, self.form)
        self.bars = FitBars()
        self.parts = Line()
        self.verdict = Label(style="small", wrap=True)
        self.override = check_box("overcommit")
        self.override.clicked.connect(lambda checked: session.edit(overcommit=checked))
        controls = row(*((field, 1) for field in fields), spacing=6)
        body = (
            self.formats,
            row((self.conversions, 1), self.formats.toggle, spacing=4),
            self.refinements,
            controls,
            self.capacity,
            self.notice,
            self.bars,
            self.parts,
            self.verdict,
        )
        self.arrange((self.all_conversions,), *body, self.override)

    def refresh(self) -> None:
        state = self.session.state
        settings, review = state.settings, state.preview.review if state.preview else None
        self.mark_changes(QUANTIZATION_SETTINGS)
        self.formats.refresh()
        choices = review.choices if review else {}
        head, kv, context = choices.get("head_quant"), choices.get("kv"), choices.get("context")
        self.head.set_options(options_of("head_quant", chosen(head, settings.head_quant)))
        self.kv.set_options(options_of("kv", chosen(kv, settings.kv)))
        self.context.set_blank(auto_text(chosen(context, settings.context)))
        self.context.start = review.plan.cache.context if review else 1024
        self.form.show("head_quant", settings.head_quant, why=explain(head))
        self.form.show("kv", settings.kv, why=explain(kv))
        self.form.show("context", settings.context, why=explain(context))
        self.capacity.refresh()
        self._show_failure()

        set_available(self.all_conversions, "" if review else "The model has not been read yet.")
        self.refinements.refresh()

        self.override.setChecked(settings.overcommit)
        self.override.setVisible(settings.overcommit or bool(review and not review.fit.fits))
        for widget in (self.bars, self.parts, self.verdict):
            widget.setVisible(review is not None)
        if review:
            self._show_conversions(review)
            self._show_fit(review)
        else:
            self.conversions.show_text("Sizes and fit appear once the model has been read.")

    def _set_context(self, context: int | None) -> None:
        """A cache that the context outgrows would be refused, so it follows the context again."""
        cache = self.session.state.settings.cache_tokens
        if context and cache and cache < context:
            self.session.edit(context=context, cache_tokens=None)
            self.session.log(f"Cache tokens went back to Auto: {cache:,} cannot hold that context")
        else:
            self.session.edit(context=context)

    def _show_failure(self) -> None:
        session = self.session
        failure = failure_among(session.state, QUANTIZATION_SETTINGS)
        if failure and failure.setting == "cache_tokens":  # Retrying could not mend it.
            action = "Use Auto", lambda: session.edit(cache_tokens=None)
            self.notice.report(failure.cause, failure.remedy, action=action, closable=False)
        else:
            show_failure(self.notice, failure, session)

    def _show_conversions(self, review: PlanReview) -> None:
        brief, full = [], []
        for each in sorted(review.conversions, key=lambda each: each.kind == "kept"):
            change = f"{each.source_encoding} → {each.format}"
            change = f"{each.format} kept" if each.kind == "kept" else change
            sizes = f"{format_bytes(each.source_bytes)} → {format_bytes(each.planned_bytes)}"
            role = each.roles[0] if len(each.roles) == 1 else ""
            cost = byte_change(each.planned_bytes - each.source_bytes) * (each.kind == "widened")
            brief.append(f"{role} {change} {cost}".strip())
            full.append(f"{change}: {', '.join(each.roles)} ({sizes})")
        is_auto = self.session.state.settings.quant == "auto"
        why = review.choices["quant"].reason if is_auto else ""
        self.conversions.show_text(joined(*brief, why), detail="\n".join(full))

    def _show_fit(self, review: PlanReview) -> None:
        fit = review.fit
        self.bars.show_pools(fit.pools, self.session.state.topology)
        sizes = {"Weights": fit.weight_bytes, "KV": fit.cache_bytes, "scratch": fit.scratch_bytes}
        self.parts.show_text(joined(*(f"{name} {format_bytes(n)}" for name, n in sizes.items())))
        self.verdict.set_tone("good" if fit.fits else "bad")
        if fit.fits:
            idle = self.session.state.idle_torch_bytes
            torch = f", of which torch holds {format_bytes(idle)}" if idle else ""
            peak = format_bytes(fit.peak_bytes)
            self.verdict.setText(f"Fits: at most {peak} with a full cache{torch}")
        else:
            ways = f" It would fit with {', or '.join(review.would_fit)}." * bool(review.would_fit)
            self.verdict.setText(" ".join(fit.problems[:2]) + ways)
