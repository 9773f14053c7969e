"""`numadeck plan`."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import typer

from numadeck.checkpoints.choices import ChoiceNeededError, ModelChoice
from numadeck.cli.flags import AsJson, model_argument
from numadeck.cli.output import print_facts, print_json, print_table
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor
from numadeck.protocol.figures import rough_rate
from numadeck.settings import Settings
from numadeck.units import format_bytes


def plan(
    model: Annotated[str, model_argument()],
    settings: Settings,
    monitor: Monitor,
    tensors: Annotated[
        bool, typer.Option("--tensors", help="List every tensor, without folding the layers.")
    ] = False,
    prove: Annotated[
        bool, typer.Option("--prove", help="Load, then ask the kernel where the pages are.")
    ] = False,
    bandwidth: Annotated[
        bool, typer.Option("--bandwidth", help="Measure memory and derive the decode ceiling.")
    ] = False,
    estimate: Annotated[
        bool, typer.Option("--estimate", help="Estimate the speeds, measuring the machine once.")
    ] = False,
    depth: Annotated[int, typer.Option(min=0, help="Cached tokens, for the estimate.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Show the mapping, placement and fit, without downloading or loading the weights."""
    try:
        _show_plan(
            settings, monitor, tensors, prove, bandwidth, depth if estimate else None, as_json
        )
    except ChoiceNeededError as error:
        _show_choices(error.choices, settings, monitor, as_json)
        raise CheckpointError(
            f"{model} holds several models.", f"Name one, as in {error.choices[0].model}."
        ) from None


def _show_choices(
    choices: Sequence[ModelChoice], settings: Settings, monitor: Monitor, as_json: bool
) -> None:
    from numadeck.loading.choosing import fit_choices

    fits = list(fit_choices(sorted(choices, key=lambda each: each.size_bytes), settings, monitor))
    if as_json:
        print_json({"choices": fits})
        return
    rows = []
    for fit in fits:
        sizes = fit.choice.size_bytes, fit.weight_bytes, fit.peak_bytes
        rows.append((fit.choice.name, *(format_bytes(n) if n else "" for n in sizes), fit.verdict))
    print_table("Models", ("File", ">Size", ">In memory", ">Peak", "Fit"), rows)


def _show_plan(
    settings: Settings,
    monitor: Monitor,
    tensors: bool,
    prove: bool,
    bandwidth: bool,
    depth: int | None,
    as_json: bool,
) -> None:
    from numadeck.cli.plan_tables import print_preview, print_proof
    from numadeck.loading.inspection import inspect_settings, preview_load
    from numadeck.planning.ceiling import decode_ceiling
    from numadeck.planning.estimate import estimate_speed, read_limit
    from numadeck.planning.spread_review import estimate_spread
    from numadeck.runtime.starting import load_without_text

    proof = ceiling = estimate = speeds = None
    if depth is not None:
        from numadeck.tuning.probing import machine_speeds

        speeds = machine_speeds(settings, monitor)
    if prove:
        runner = load_without_text(settings, monitor)
        runner.warm_up(monitor)
        inspection, preview, proof = runner.inspection, runner.preview, runner.prove_placement()
        runner.close()
    else:
        inspection = inspect_settings(settings, monitor)
        preview = preview_load(inspection, settings, monitor=monitor)
        for warning in preview.warnings:
            monitor.warn(warning)
    review = preview.review
    if review.machines and depth is not None:
        estimate = estimate_spread(review.plan, inspection.mapped.program, review.machines, depth)
    elif speeds and depth is not None:
        limit = read_limit(review.plan, review.traffic, speeds)
        estimate = estimate_speed(review.plan, inspection.mapped.program, speeds, limit, depth)
    if bandwidth:
        from numadeck.backends.bandwidth import measure_bandwidth

        measured = measure_bandwidth(preview.device.names, monitor)
        if (ceiling := decode_ceiling(review.plan, review.traffic, measured)) is None:
            monitor.warn(f"No ceiling could be derived for this plan on {review.plan.label}.")
    if not as_json:
        print_preview(preview, ceiling, folded=not tensors)
        if estimate:
            rates = {"decode": estimate.decode_tps, "prefill": estimate.prefill_tps}
            print_facts(
                f"Estimated at depth {depth:,}; bench measures it",
                {name: f"{rough_rate(rate)} tok/s" for name, rate in rates.items()},
            )
        if proof:
            print_proof(proof)
        return
    print_json(
        {
            "model": preview.name,
            "architecture": preview.summary.architecture,
            "peak_bytes": review.fit.peak_bytes,
            "fits": review.fit.fits,
            "cache_bytes": review.fit.cache_bytes,
            "download_bytes": preview.download_bytes,
            "summary": preview.summary,
            "device": preview.device,
            **msgspec.structs.asdict(review),
            "warnings": preview.warnings,
            "tensors": [msgspec.structs.asdict(row) for row in preview.tensors],
            "ceiling": ceiling,
            "proof": proof,
            "estimated_decode_tps": estimate and estimate.decode_tps,
            "estimated_prefill_tps": estimate and estimate.prefill_tps,
        }
    )
