"""`numadeck tune`."""

import sys
from typing import Annotated, get_args

import msgspec
import typer

from numadeck.cli.exits import UsageError, checking_flags
from numadeck.cli.flags import AsJson, model_argument
from numadeck.cli.output import print_facts, print_json, print_table
from numadeck.errors import FitError
from numadeck.monitor import Monitor
from numadeck.protocol.figures import BALANCED_KL, describe_kl
from numadeck.protocol.quality_report import Estimate
from numadeck.protocol.tune_report import Goal, Trial, TuneReport, TuneRequest
from numadeck.settings import Settings
from numadeck.settings.parser import parse_size
from numadeck.units import format_bytes

_SETUP = (
    "backend",
    "quant",
    "head_quant",
    "kv",
    "threads",
    "nodes",
    "placement",
    "batch",
    "parallel",
    "draft",
)
_OUTCOMES = {
    "running": "interrupted",
    "complete": "search complete",
    "out_of_time": "out of time; a larger --budget tries more",
    "cancelled": "cancelled",
}


def tune(
    model: Annotated[str, model_argument()],
    settings: Settings,
    monitor: Monitor,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="How long to search.")] = 60,
    goal: Annotated[str, typer.Option(help="decode, prefill, memory or users.")] = "decode",
    users: Annotated[int, typer.Option(help="How many, for the goal users.")] = 8,
    memory_cap: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Skip plans that need more, as 8GiB.")
    ] = None,
    max_kl: Annotated[
        float | None, typer.Option(metavar="KL", help="The quality floor, as 0.05.")
    ] = None,
    save: Annotated[
        str | None, typer.Option(metavar="NAME", help="Save the winner as this profile.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Search for the best settings, starting from those given."""
    from numadeck.cli.profiles import save_here
    from numadeck.records.profiles import profile_path
    from numadeck.tuning import tune as search
    from numadeck.tuning.recording import Recorder

    goals: dict[str, Goal] = {name: name for name in get_args(Goal)}
    if (wanted := goals.get(goal.strip().lower())) is None:
        raise UsageError(f"goal cannot be {goal!r}.", f"Give one of {', '.join(goals)}.")
    with checking_flags():
        cap = None if memory_cap is None else parse_size("memory_cap", memory_cap)
        request = TuneRequest(wanted, budget, cap, max_kl, users)
        if save is not None:
            profile_path(save)  # A bad name is better refused before the search.
    recorder = Recorder(monitor)
    report = search.tune(settings, request, monitor, lambda now: recorder.tune(settings, now))
    if as_json:
        runs = [_flatten(trial) for trial in report.trials]
        fields = msgspec.structs.asdict(report)
        del fields["trials"]
        print_json(
            fields | {"runs": runs, "best": None if report.best is None else runs[report.best]}
        )
    else:
        print_search(report)
    if report.outcome == "cancelled":
        return
    if report.winner is None:
        raise FitError(
            "No trial fitted in memory and met the quality floor.",
            "Raise --memory-cap or --max-kl, or lower --context.",
        )
    if max_kl is None and (warning := _unheeded_loss(report, report.winner)):
        monitor.warn(warning)
    if save is not None:
        print(f"Saved {save_here(save, report.winner.settings)}.", file=sys.stderr)


def _unheeded_loss(report: TuneReport, winner: Trial) -> str:
    """Without a floor, the fastest wins whatever it loses."""
    from numadeck.tuning.ranking import rank

    if winner.kl is None or winner.kl.value <= BALANCED_KL:
        return ""
    truer = [each for each in report.trials if each.kl and each.kl.value <= BALANCED_KL]
    best = rank(truer, report.request.goal).best
    instead = "" if best is None else f" Here that would be {report.trials[best].setup['quant']}."
    return (
        f"The winner, {winner.setup['quant']}, has a KL of {winner.kl.value:.2g}: "
        f"{describe_kl(winner.kl.value)}, with perplexity {winner.perplexity_change or 0:+.0%}. "
        f"--max-kl {BALANCED_KL:g} allows only a slight loss.{instead}"
    )


def print_search(report: TuneReport) -> None:
    def verdict(trial: Trial) -> str:
        marks = {
            "best": trial.number == report.best,
            "tie": trial.number in report.ties,
            "too noisy to tell": trial.number in report.unsettled,
            "frontier": trial.number in report.frontier,
            trial.note: bool(trial.note),
        }
        return ", ".join(mark for mark, applies in marks.items() if applies)

    varied = [key for key in _SETUP if len({each.setup.get(key) for each in report.trials}) > 1]
    print_table(
        f"{report.model}: {len(report.trials)} trials in {report.seconds:.0f} s "
        f"({_OUTCOMES[report.outcome]})",
        (*varied, ">Decode tok/s", ">Prefill tok/s", ">Memory", ">KL", ""),
        [
            (
                *(trial.setup.get(key, "") for key in varied),
                _with_error(trial.decode_tps),
                _with_error(trial.prefill_tps),
                format_bytes(trial.peak_bytes),
                f"{trial.kl.value:.4f}" if trial.kl else "",
                verdict(trial),
            )
            for trial in report.trials
        ],
    )
    if winner := report.winner:
        facts = {key: winner.setup.get(key) for key in _SETUP}
        facts["quality"] = describe_kl(winner.kl.value) if winner.kl else None
        print_facts(f"Best for {report.request.goal}", facts)


def _with_error(rate: Estimate | None) -> str:
    return f"{rate.value:,.1f} ± {rate.error:,.1f}" if rate else ""


def _flatten(trial: Trial) -> dict[str, object]:
    flat = msgspec.structs.asdict(trial)
    for key, estimate in trial.estimates.items():
        flat |= {key: estimate and estimate.value, f"{key}_error": estimate and estimate.error}
    return flat
