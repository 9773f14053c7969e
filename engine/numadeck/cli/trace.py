"""`numadeck trace`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from numadeck.cli.exits import checking_flags
from numadeck.cli.flags import WORKLOAD_HELP, AsJson, model_argument
from numadeck.cli.output import print_facts, print_json, print_table
from numadeck.monitor import Monitor
from numadeck.settings import Settings
from numadeck.settings.parser import parse_settings

if TYPE_CHECKING:
    from numadeck.protocol.activity import Activity, ExpertUse
    from numadeck.protocol.trace_report import TraceReport

_BAR = 30
_FAVOURITES = 4


def trace(
    model: Annotated[str, model_argument()],
    settings: Settings,
    monitor: Monitor,
    depth: Annotated[int, typer.Option(help=WORKLOAD_HELP["depth"])] = 0,
    tokens: Annotated[int, typer.Option(help="How many to time.")] = 32,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write Chrome trace JSON."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show where a decoded token's time goes, and what would help."""
    from numadeck.backends.bandwidth import bandwidth_if_possible
    from numadeck.hardware.devices import resolve_device
    from numadeck.records.trace_export import export_trace
    from numadeck.runtime.starting import load_runner
    from numadeck.tuning.recording import Recorder
    from numadeck.tuning.trace import needed_context, run_trace

    with checking_flags():
        context = needed_context(depth, tokens)
        own = parse_settings({"context": settings.context or context, "draft": None}, settings)
    if settings.draft:
        monitor.warn("The trace times the model alone, so draft is ignored.")
    bandwidth = bandwidth_if_possible(resolve_device(settings).names, monitor)
    with closing(load_runner(own, monitor)) as runner:
        report = run_trace(runner, depth, tokens, bandwidth, monitor)
        Recorder(monitor).trace(runner, report)
    assert report.activity is not None
    if as_json:
        _print_json(report, report.activity)
    else:
        print_trace(report)
        _print_activity(report.activity)
    if output:
        export_trace(report, output.expanduser())
        print(f"Wrote {output}.", file=sys.stderr)


def print_trace(report: "TraceReport") -> None:
    limit = report.limit_gbps
    print_table(
        f"{report.model}: {report.token_s * 1e3:.3g} ms a token at depth {report.depth:,}"
        + (f"; memory allows {limit:.3g} GB/s" if limit else ""),
        ("Part", ">ms", ">Share", "", ">GB/s", ">Of the limit"),
        [
            (
                part.name,
                f"{part.seconds * 1e3:.3f}",
                f"{part.seconds / report.token_s:.0%}",
                "#" * round(_BAR * part.seconds / report.token_s),
                f"{part.read_gbps:.1f}" if part.read_gbps else "",
                f"{part.read_gbps / limit:.0%}" if part.read_gbps and limit else "",
            )
            for part in report.parts
        ],
    )
    for finding in report.findings:
        print(finding.cause, finding.remedy, end="\n\n")


def _print_activity(activity: "Activity") -> None:
    rows = [(w.node, w.cpu, f"{w.working:.0%}", f"{w.waiting:.0%}") for w in activity.workers]
    print_table("Workers", (">Node", ">CPU", ">Working", ">Waiting"), rows)
    reads = {f"node {at}": own for at, own in activity.read_gbps.items()} | activity.device_gbps
    print_facts("Reads", {place: f"{own:.3g} GB/s" for place, own in reads.items()})
    if activity.experts:
        _print_experts(activity.experts)


def _print_experts(experts: "ExpertUse") -> None:
    rows = []
    for layer, counts in zip(experts.layers, experts.counts, strict=True):
        best = counts.argsort()[::-1][:_FAVOURITES]
        rows.append((layer, (counts > 0).sum(), ", ".join(f"{at} ({counts[at]})" for at in best)))
    print_table("Experts", (">Layer", ">Used", "Chosen most (times)"), rows)


def _print_json(report: "TraceReport", activity: "Activity") -> None:
    keys = "model", "depth", "tokens", "token_s", "parts", "limit_gbps", "findings", "operations"
    experts = activity.experts
    counts = dict(zip(experts.layers, experts.counts.tolist(), strict=True)) if experts else {}
    more = {"workers": activity.workers, "read_gbps": activity.read_gbps, "expert_counts": counts}
    more["device_gbps"] = activity.device_gbps
    print_json({key: getattr(report, key) for key in keys} | more)
