"""Searches the settings one dimension at a time, within a time budget."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from numadeck.errors import (
    CancelledError,
    DeviceError,
    FitError,
    NumericError,
    PromptError,
    SettingsError,
)
from numadeck.hardware.topology import read_topology
from numadeck.loading.draft import require_same_tokens
from numadeck.loading.inspection import inspect_settings, preview_load
from numadeck.monitor import Monitor, WarnsOnce
from numadeck.planning.cache import pages_for
from numadeck.planning.mixing import calibratable
from numadeck.planning.plan import LoadPlan
from numadeck.protocol.bench_report import Workload
from numadeck.protocol.figures import estimate_rate
from numadeck.protocol.preview import Preview
from numadeck.protocol.tune_report import Outcome, Trial, TuneReport, TuneRequest
from numadeck.runtime.meter import Meter
from numadeck.settings import Settings
from numadeck.text.model_text import ModelText
from numadeck.tuning.quality import obstacle_to_quality
from numadeck.tuning.ranking import frontier, rank, speed
from numadeck.tuning.replies import reply_rates
from numadeck.tuning.rig import Rig
from numadeck.tuning.space import Dimension, Space
from numadeck.units import format_bytes

_SEARCH_SHARE = 0.8  # Of the budget. The rest is kept for measuring the leaders again.
_REPEAT_SHARE = 1 / 200  # Of the budget, for one repeat of the goal's half of the workload.
_QUALITY_SHARE = 1 / 100
_LEADERS = 3
_LEADING = 0.85  # Of the best speed.
_LEADER_SAMPLES = 9
_MOST_SAMPLES = 24
_NOISY = 0.03  # A standard error, as a share of its speed.


class _OutOfTime(CancelledError):
    pass


class _Clock(WarnsOnce):
    """Shows the time as the only progress, and stops any stage once `limit_s` has passed."""

    def __init__(self, parent: Monitor, budget_s: float) -> None:
        super().__init__(parent)
        self.limit_s: float | None = None
        self._total = max(1, round(budget_s))
        self._started = time.monotonic()
        self._shown = -1

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def check(self) -> None:
        super().check()
        seconds = self.seconds
        if self.limit_s is not None and seconds > self.limit_s:
            raise _OutOfTime
        if self._shown != int(seconds) < self._total:
            self._shown = int(seconds)
            self.parent.progress("Tuning", self._shown, self._total, "steps")

    def finish(self) -> None:
        self.parent.progress("Tuning", self._total, self._total, "steps")


def tune(
    settings: Settings,
    request: TuneRequest,
    monitor: Monitor,
    on_update: Callable[[TuneReport], None] = lambda report: None,
    meter: Meter | None = None,
) -> TuneReport:
    """Starts from `settings`. A cancel ends the search with what it has, instead of raising.

    The budget starts after any download, and always allows one trial to be measured.
    """
    return _Search(settings, request, monitor, on_update, meter).run()


class _Search:
    def __init__(
        self,
        start: Settings,
        request: TuneRequest,
        monitor: Monitor,
        on_update: Callable[[TuneReport], None],
        meter: Meter | None,
    ) -> None:
        self._start, self._request, self._on_update = start, request, on_update
        self._inspection = inspect_settings(start, monitor)
        draft = self._inspection.draft_for(start, monitor)
        self._require_hope(monitor)
        text = self._inspection.checkpoint.load_text(monitor)
        if draft and draft.is_whole_model:
            require_same_tokens(draft, self._inspection.mapped.program, text.tokenizer, monitor)
        self._judges_quality = self._can_judge_quality(text)
        self._drafts = self._draft_sources()
        self._inspection.checkpoint.fetch(monitor)
        self._clock = _Clock(monitor, request.budget_s)
        self._rig = Rig(self._inspection, text, meter, self._clock)
        self._trials: list[Trial] = []
        self._plans: list[LoadPlan] = []  # One for each trial.
        self._seen: set[tuple[LoadPlan, bool, str | None]] = set()
        self._workload: Workload | None = None
        self._quality_tokens = 0

    def run(self) -> TuneReport:
        outcome: Outcome = "complete"
        try:
            try:
                self._descend()
            except _OutOfTime:
                outcome = "out_of_time"
            self._clock.limit_s = self._request.budget_s
            self._measure_leaders_again()
        except _OutOfTime:
            pass
        except CancelledError:
            outcome = "cancelled"
        finally:
            self._rig.close()
            self._clock.finish()
        return self._publish(outcome)

    def _require_hope(self, monitor: Monitor) -> None:
        """Refuses a model that cannot fit before it is downloaded."""
        preview_load(self._inspection, self._start, monitor=monitor)
        if self._inspection.checkpoint.download_bytes:
            least = replace(self._start, quant="q4_0", head_quant="q4_0", kv="q8_0", batch=64)
            least = replace(least, weight_budget=None)
            fit = preview_load(self._inspection, least, monitor=monitor).review.fit
            if not fit.fits:
                raise FitError(" ".join(fit.problems), "Choose a smaller model or context.")

    def _can_judge_quality(self, text: ModelText) -> bool:
        obstacle = obstacle_to_quality(self._inspection, self._start)
        if not obstacle and not text.tokenizer:
            obstacle = text.tokenizer_problem
        if obstacle and self._request.max_kl is not None:
            raise SettingsError(obstacle, "Tune it without a quality floor.")
        return obstacle is None

    def _draft_sources(self) -> tuple[str, ...]:
        """A draft changes only decoding, and only that of real text."""
        if self._request.goal not in ("decode", "users") or not self._judges_quality:
            return ()
        own = "mtp" if self._inspection.mapped.summary.has_mtp else None
        return tuple(dict.fromkeys(filter(None, (self._start.draft, own, "lookup"))))

    def _descend(self) -> None:
        self._try(self._start)
        if self._drafts:
            self._try(replace(self._start, draft=None))
        tried = 0
        while tried < len(self._trials):
            tried = len(self._trials)
            prefill = self._workload.prefill if self._workload else 0
            users = self._request.concurrent
            space = Space(self._start, read_topology(), prefill, users, self._drafts)
            for dimension in space.dimensions:
                is_decided = self._request.goal in ("decode", "users") and self._report().winner
                if dimension == space.batch and is_decided:
                    continue  # It cannot change decoding, so only noise would choose.
                self._vary(dimension)
                if dimension == space.blocks and self._report().best is None:
                    self._vary(space.floats)  # The floor may ask for more than 8 bits.

    def _vary(self, dimension: Dimension) -> None:
        anchor = self._anchor()
        for change in dimension(anchor.settings, self._plans[anchor.number]):
            trial = self._try(replace(anchor.settings, **change))
            if trial and trial.status == "below_floor" and self._may_calibrate(trial):
                # Feedback would take most of the budget.
                method = trial.settings.calibration.replace("auto", "quick")
                self._try(replace(trial.settings, calibrate=True, calibration=method))

    def _may_calibrate(self, trial: Trial) -> bool:
        """The quick method takes away up to half of the loss."""
        assert trial.kl is not None
        return trial.settings.quant == "q4_0" or trial.kl.value <= 2 * (self._request.max_kl or 0)

    def _anchor(self) -> Trial:
        """The best trial or, while there is none, the nearest to being allowed.

        Without a draft, whose gain depends on what each format happens to write.
        """
        plain = [each for each in self._trials if not (self._drafts and each.settings.draft)]
        trials = plain or self._trials
        if (best := rank(trials, self._request.goal).best) is not None:
            return self._trials[best]
        return min(trials, key=lambda each: (0, each.kl.value) if each.kl else (1, each.peak_bytes))

    def _preview(self, settings: Settings) -> Preview:
        return preview_load(self._inspection, settings, self._rig.credit(), monitor=self._clock)

    def _switch(self, preview: Preview) -> None:
        """A draft that is not measured still counts in the fit, since the winner will load it."""
        if preview.settings.draft and not self._drafts:
            preview = self._preview(replace(preview.settings, draft=None))
        self._rig.switch(preview)

    def _try(self, settings: Settings) -> Trial | None:
        """None when these settings are impossible here, or make a plan that was tried."""
        self._clock.check()
        try:
            preview = self._preview(settings)
        except (SettingsError, DeviceError, FitError):
            return None
        plan, fit, cap = preview.review.plan, preview.review.fit, self._request.memory_cap
        key = plan, settings.calibrate and bool(calibratable(plan)), settings.draft
        if key in self._seen:
            return None
        self._seen.add(key)
        trial = Trial(len(self._trials), settings, preview.setup, "ok", fit.peak_bytes)
        if not fit.fits:
            trial = replace(trial, status="skipped", note=" ".join(fit.problems))
        elif cap and fit.peak_bytes > cap:
            note = f"It needs {format_bytes(fit.peak_bytes)}; the cap is {format_bytes(cap)}."
            trial = replace(trial, status="skipped", note=note)
        else:
            try:
                self._switch(preview)
                trial = self._judge(self._measure(trial))
                self._clock.limit_s = _SEARCH_SHARE * self._request.budget_s
            except (DeviceError, FitError, NumericError, PromptError) as error:
                self._rig.close()
                trial = replace(trial, status="failed", note=error.cause)
        self._trials.append(trial)
        self._plans.append(plan)
        self._publish("running")
        while (
            self._is_noisy(trial) and self._clock.seconds < _SEARCH_SHARE * self._request.budget_s
        ):
            trial = self._trials[trial.number] = self._measure(trial)  # While it is loaded.
        return trial

    def _is_noisy(self, trial: Trial) -> bool:
        """And near enough to the best for that to matter."""
        goal, best = self._request.goal, self._report().winner
        if trial.status != "ok" or best is None or goal == "memory":
            return False
        own = speed(trial, goal)
        is_near = own.value + 2 * own.error >= _LEADING * speed(best, goal).value
        is_vague = own.error > _NOISY * own.value
        return is_near and is_vague and len(trial.decode_samples) < _LEADER_SAMPLES

    def _measure(self, trial: Trial) -> Trial:
        """Adds samples from the model in the rig."""
        self._workload = self._workload or self._size_workload()
        runner, workload = self._rig.runner, self._workload
        cache = runner.preview.review.plan.cache
        room = pages_for(cache.tokens) // pages_for(workload.context)
        workload = replace(workload, users=min(workload.users, cache.parallel, room))
        report = self._rig.bench(workload)
        drafts = runner.preview.settings.draft
        decodes = reply_rates(runner, workload, self._clock) if drafts else report.decode_samples
        decodes = trial.decode_samples + decodes
        prefills = trial.prefill_samples + report.prefill_samples
        return replace(
            trial,
            decode_samples=decodes,
            prefill_samples=prefills,
            decode_tps=estimate_rate(decodes),
            prefill_tps=estimate_rate(prefills),
        )

    def _judge(self, trial: Trial) -> Trial:
        if not self._judges_quality:
            return trial
        found, floor = self._rig.divergence(self._quality_tokens), self._request.max_kl
        change = found.perplexity.value / found.source_perplexity.value - 1
        trial = replace(trial, kl=found.kl, top1=found.top1, perplexity_change=change)
        if floor is not None and found.kl.value > floor:
            note = f"Its KL is {found.kl.value:.3g}; the floor is {floor:g}."
            return replace(trial, status="below_floor", note=note)
        return trial

    def _size_workload(self) -> Workload:
        """One workload for every trial, as long as the first model's speed allows."""
        context = self._rig.runner.preview.review.plan.cache.context
        probe = self._rig.bench(Workload(min(16, context), min(4, context), repeats=1))
        assert probe.prefill_tps is not None
        assert probe.decode_tps is not None

        def tokens(rate: float, share: float, least: int, most: int) -> int:
            affordable = max(1.0, rate * share * self._request.budget_s)
            nearest = 1 << (int(affordable * 1.41).bit_length() - 1)
            return min(max(nearest, least), most, max(1, context // 2))

        # The half that is not the goal gets less time.
        weight = 2 if self._request.goal == "prefill" else 0.5
        self._quality_tokens = tokens(probe.prefill_tps, _QUALITY_SHARE, 64, 256)
        users = self._request.concurrent
        longest = 512 if self._rig.runner.preview.review.plan.device == "cpu" else 2048
        prefill = tokens(
            probe.prefill_tps / users, _REPEAT_SHARE * weight, 16, longest if users == 1 else 64
        )
        return Workload(
            users=users,
            prefill=prefill,
            depth=min(prefill, context - max(1, context // 2)),  # Or the KV type would not show.
            decode=tokens(probe.decode_tps, _REPEAT_SHARE * min(1, 1 / weight), 4, 64),
        )

    def _measure_leaders_again(self) -> None:
        """In turns, so that a lucky moment of the machine does not choose the winner."""
        goal = self._request.goal
        while goal != "memory":
            valid = [trial for trial in self._trials if trial.status == "ok"]
            valid.sort(key=lambda trial: -speed(trial, goal).value)
            leaders = [
                trial
                for trial in valid[:_LEADERS]
                if speed(trial, goal).value >= _LEADING * speed(valid[0], goal).value
            ]
            due = [each for each in leaders if len(each.decode_samples) < _LEADER_SAMPLES]
            due = due if len(leaders) > 1 else []
            best, _, unsettled = rank(self._trials, goal)
            if best is not None and unsettled:
                doubtful = (self._trials[number] for number in (best, *unsettled))
                due += [each for each in doubtful if len(each.decode_samples) < _MOST_SAMPLES]
            if (trial := min(due, key=lambda each: len(each.decode_samples), default=None)) is None:
                return
            self._clock.check()
            self._switch(self._preview(trial.settings))
            self._trials[trial.number] = self._measure(trial)
            self._publish("running")

    def _report(self, outcome: Outcome = "running") -> TuneReport:
        best, ties, unsettled = rank(self._trials, self._request.goal)
        return TuneReport(
            request=self._request,
            model=self._inspection.checkpoint.name,
            outcome=outcome,
            trials=tuple(self._trials),
            best=best,
            ties=ties,
            unsettled=unsettled,
            frontier=frontier(self._trials, self._request.goal),
            workload=self._workload,
            seconds=self._clock.seconds,
            loads=self._rig.loads,
        )

    def _publish(self, outcome: Outcome) -> TuneReport:
        report = self._report(outcome)
        self._on_update(report)
        return report
