"""Turns results into entries of the history."""

import statistics
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence

import msgspec

import numadeck
from numadeck.errors import StorageError
from numadeck.hardware.topology import read_topology
from numadeck.monitor import Monitor
from numadeck.protocol.bench_report import BenchReport
from numadeck.protocol.preview import Preview
from numadeck.protocol.quality_report import QualityReport
from numadeck.protocol.results import Piece, ReplyStats
from numadeck.protocol.runs import NodeFacts, Proof, Run, RunKind, describe_machine
from numadeck.protocol.shapes import random_source
from numadeck.protocol.sweep_report import SweepReport
from numadeck.protocol.trace_report import TraceReport
from numadeck.protocol.tune_report import TuneReport
from numadeck.records.history import History
from numadeck.runtime.meter import ReplyMeter
from numadeck.runtime.runner import Reply, Runner
from numadeck.settings import Settings


class Recorder:
    """Saves runs and tells `on_saved`. A history that cannot be written costs only a warning."""

    def __init__(self, monitor: Monitor, on_saved: Callable[[Run], None] | None = None) -> None:
        self._monitor = monitor
        self._on_saved = on_saved
        self._has_warned = False
        self._first: Run | None = None

    def bench(self, runner: Runner, report: BenchReport) -> None:
        workload = {
            f"{key}_tokens": getattr(report.workload, key) for key in ("prefill", "decode", "depth")
        }
        samples = {"decode_tps": report.decode_samples, "prefill_tps": report.prefill_samples}
        metrics = msgspec.structs.asdict(report) | workload
        metrics |= {} if report.workload.warm_up else {"warm_up": 0}
        run = _planned_run("bench", runner.preview, runner.facts.isa, metrics, samples)
        if (users := report.workload.users) > 1:
            run = msgspec.structs.replace(run, setup=run.setup | {"users": str(users)})
        self._save(_with_proof(run, runner))

    def trace(self, runner: Runner, report: TraceReport) -> None:
        metrics = {"token_s": report.token_s, "decode_tps": 1 / report.token_s}
        run = _planned_run("trace", runner.preview, runner.facts.isa, metrics, {})
        brief = msgspec.structs.replace(report, operations=(), lanes=(), host=(), activity=None)
        self._save(_with_proof(msgspec.structs.replace(run, trace=brief), runner))

    def sweep(self, settings: Settings, report: SweepReport, runner: Runner | None) -> None:
        """Call at every point: each replaces the last. `runner` holds the latest point's model."""
        if not report.points:
            return
        metrics: dict[str, object] = {"points": len(report.points)}
        for rate in ("decode_tps", "prefill_tps"):
            rates = [own.value for point in report.points if (own := getattr(point, rate))]
            metrics[rate] = max(rates, default=None)
        setup = runner.preview.setup if runner else {}
        setup |= {axis.name: "varied" for axis in report.request.axes}
        run = _new_run("sweep", report.model, settings, setup, metrics, {})
        run = msgspec.structs.replace(self._as_update(run), sweep=report)
        has_ended = report.outcome != "running"
        self._save(_with_proof(run, runner) if runner and has_ended else run, tells=has_ended)

    def quality(self, preview: Preview, report: QualityReport, tokens: int, is_own: bool) -> None:
        """Of at most `tokens` tokens of the user's own text, or of the bundled one."""
        metrics: dict[str, object] = {
            "predicted_tokens": report.predicted_tokens,
            "most_tokens": tokens,
            "own_text": int(is_own),
        }
        for key in ("kl", "top1", "perplexity", "source_perplexity"):
            estimate = getattr(report, key)
            metrics |= {key: estimate.value, f"{key}_error": estimate.error}
        kls = [token.kl for token in report.tokens if token.kl is not None]
        samples = {"kl": kls, "layer_error": report.layer_errors}
        self._save(_planned_run("quality", preview, None, metrics, samples))

    def reply(self, runner: Runner, pieces: Iterable[Piece], meter: ReplyMeter) -> Reply:
        """Passes a reply through, and saves its numbers if it finishes. `meter` is its own."""
        for piece in pieces:
            if piece.stats:
                self.finished_reply(runner, piece.stats, meter)
            yield piece

    def finished_reply(self, runner: Runner, stats: ReplyStats, meter: ReplyMeter) -> None:
        metrics = msgspec.structs.asdict(stats) | {"load_s": runner.facts.load_s}
        samples = {"decode_tps": meter.rates()}
        self._save(_planned_run("generate", runner.preview, runner.facts.isa, metrics, samples))

    def served(
        self, preview: Preview, isa: str | None, totals: Mapping[str, int], rates: Sequence[float]
    ) -> None:
        """Call as the totals grow: each replaces the last."""
        metrics = {**totals, "decode_tps": statistics.median(rates) if rates else None}
        run = _planned_run("serve", preview, isa, metrics, {"decode_tps": rates})
        self._save(self._as_update(run))

    def tune(self, settings: Settings, report: TuneReport) -> None:
        """Call at every step: each replaces the last, so that a killed search leaves its trials."""
        if not report.trials:
            return
        metrics: dict[str, object] = {"trials": len(report.trials), "seconds": report.seconds}
        run = _new_run("tune", report.model, settings, {}, metrics, {})
        if winner := report.winner:
            metrics |= {key: each.value for key, each in winner.estimates.items() if each}
            metrics["peak_bytes"] = winner.peak_bytes
            samples = {"decode_tps": winner.decode_samples, "prefill_tps": winner.prefill_samples}
            run = _new_run("tune", report.model, winner.settings, winner.setup, metrics, samples)
        run = msgspec.structs.replace(self._as_update(run), tune=report)
        self._save(run, tells=report.outcome != "running")

    def _as_update(self, run: Run) -> Run:
        first = self._first = self._first or run
        return msgspec.structs.replace(run, id=first.id, time_s=first.time_s)

    def _save(self, run: Run, *, tells: bool = True) -> None:
        try:
            History().save(run)
        except StorageError as error:
            if not self._has_warned:
                self._monitor.warn(f"This run is not in the history. {error}")
            self._has_warned = True
        if tells and self._on_saved:
            self._on_saved(run)


def _with_proof(run: Run, runner: Runner) -> Run:
    if not runner.preview.review.plan.placed_part:
        return run
    found = runner.prove_placement()
    proof = Proof(found.proven, found.summary, found.weights.planned, found.weights.resident)
    return msgspec.structs.replace(run, proof=proof)


def _planned_run(
    kind: RunKind,
    preview: Preview,
    isa: str | None,
    metrics: Mapping[str, object],
    samples: Mapping[str, Iterable[float]],
) -> Run:
    fit = preview.review.fit
    figures = {**metrics, "peak_bytes": fit.peak_bytes, "weight_bytes": fit.weight_bytes}
    setup = preview.setup | ({"isa": isa} if isa else {})
    return _new_run(kind, preview.name, preview.settings, setup, figures, samples)


def _new_run(
    kind: RunKind,
    model: str,
    settings: Settings,
    setup: dict[str, str],
    metrics: Mapping[str, object],
    samples: Mapping[str, Iterable[float]],
) -> Run:
    series = {name: tuple(float(f"{x:.6g}") for x in values) for name, values in samples.items()}
    topology = read_topology()
    return Run(
        id=uuid.uuid4().hex,
        kind=kind,
        time_s=time.time(),
        model=model,
        random_weights=random_source(settings.model) is not None,
        settings=settings,
        setup=setup,
        machine=describe_machine(topology),
        nodes=tuple(
            NodeFacts(n.id, len(n.cores), n.memory_bytes, n.distances) for n in topology.nodes
        ),
        version=numadeck.__version__,
        metrics={key: value for key, value in metrics.items() if isinstance(value, int | float)},
        samples={name: values for name, values in series.items() if values},
    )
