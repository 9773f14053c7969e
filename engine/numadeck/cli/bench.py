"""`numadeck bench`."""

import statistics
from contextlib import closing
from typing import Annotated

import msgspec

from numadeck.cli.exits import checking_flags
from numadeck.cli.flags import AsJson, model_argument
from numadeck.cli.output import print_facts, print_json
from numadeck.monitor import Monitor
from numadeck.protocol.bench_report import Workload
from numadeck.settings import Settings


def bench(
    model: Annotated[str, model_argument()],
    settings: Settings,
    monitor: Monitor,
    workload: Workload,
    as_json: AsJson = False,
) -> None:
    """Measure prefill and decode speed. The context is by default just large enough."""
    from numadeck.runtime.starting import load_without_text
    from numadeck.tuning.bench import run_bench, with_room
    from numadeck.tuning.recording import Recorder

    with checking_flags():
        settings = with_room(settings, workload)
    if settings.draft:
        monitor.warn("The benchmark measures the model alone, so draft is ignored.")
    runner = load_without_text(msgspec.structs.replace(settings, draft=None), monitor)
    with closing(runner):
        report, preview = run_bench(runner, workload, monitor), runner.preview
        Recorder(monitor).bench(runner, report)
    setup = {
        "model": preview.name,
        "device": ",".join(preview.device.names),
        "backend": preview.device.backend,
        "isa": runner.facts.isa,
        **{str(name): choice.value for name, choice in preview.review.choices.items()},
    }
    if as_json:
        print_json({**msgspec.structs.asdict(report), "setup": setup})
        return
    users, depth, repeats = workload.users, workload.depth, workload.repeats
    each_user = report.decode_tps / users if report.decode_tps and users > 1 else None
    print_facts("Setup", setup)
    print_facts(
        f"Median of {repeats}, at depth {depth:,}" + f", for {users} users together" * (users > 1),
        {
            f"prefill {workload.prefill:,}": _rate(report.prefill_tps, report.prefill_samples),
            f"decode {workload.decode:,}": _rate(report.decode_tps, report.decode_samples),
            "each user": _rate(each_user, ()),
            "memory read": f"{report.read_gbps:,.1f} GB/s" if report.read_gbps else None,
            "load": f"{report.load_s:.2f} s",
            "compile": f"{report.compile_s:.2f} s" if report.compile_s else None,
        },
    )


def _rate(median: float | None, samples: tuple[float, ...]) -> str | None:
    spread = f" ± {statistics.stdev(samples):,.1f}" if len(samples) > 1 else ""
    return f"{median:,.1f}{spread} tok/s" if median else None
