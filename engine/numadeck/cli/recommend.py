"""`numadeck recommend`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from numadeck.cli.flags import AsJson
from numadeck.cli.output import print_json, print_table
from numadeck.monitor import Monitor
from numadeck.protocol.figures import rough_rate
from numadeck.settings import Settings
from numadeck.units import format_bytes

if TYPE_CHECKING:
    from numadeck.protocol.rating import Rating, Way


def recommend(
    settings: Settings,
    monitor: Monitor,
    min_tps: Annotated[
        float, typer.Option(min=0, metavar="N", help="The least decode speed, in tokens a second.")
    ] = 0,
    folder: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="A further folder of models.")
    ] = None,
    search: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Rank the hub's models of this name instead.")
    ] = None,
    measure: Annotated[bool, typer.Option("--measure", help="Measure this machine again.")] = False,
    as_json: AsJson = False,
) -> None:
    """Rank the models that fit this machine and are fast enough, the largest first."""
    from numadeck.checkpoints.hub.client import search_repos
    from numadeck.checkpoints.library import scan_library
    from numadeck.loading.rating import rate_models
    from numadeck.protocol.shapes import bundled_shapes
    from numadeck.tuning.probing import machine_speeds

    if search is None:
        entries = scan_library(folder or (), monitor)
        models = [each.model for each in entries if each.complete and each.base is None]
        models += [shape.model for shape in bundled_shapes()]
    else:
        models = [each.model for each in search_repos(search, monitor)]
    machine_speeds(settings, monitor, again=measure)
    ratings = []
    for rating in rate_models(models, settings, monitor):
        ratings.append(rating)
        monitor.progress("Reading headers", len(ratings), len(models), "steps")
    ratings.sort(key=lambda rating: -rating.parameters)
    ranked = [(each, way) for each in ratings if each.generates and (way := each.best(min_tps))]
    others = {r.model: _why_not(r) for r in ratings if not (r.generates and r.best(min_tps))}
    if as_json:
        left_out = [{"model": model, "reason": reason} for model, reason in others.items()]
        print_json({"models": [_flatten(*each) for each in ranked], "left_out": left_out})
        return
    if not ranked:
        print("No model fits" + f" and reaches {min_tps:g} tokens a second" * bool(min_tps) + ".\n")
    print_table(
        "What runs here, with estimated tokens a second",
        ("Model", ">Billions", "Format", ">Memory", ">Decode", ">Prefill"),
        [
            (
                rating.model,
                f"{rating.parameters / 1e9:.3g}",
                way.label,
                format_bytes(way.peak_bytes),
                rough_rate(way.estimate.decode_tps),
                rough_rate(way.estimate.prefill_tps),
            )
            for rating, way in ranked
            if way.estimate
        ],
    )
    print_table("Left out", ("Model", "Why"), others.items())


def _why_not(rating: "Rating") -> str:
    if rating.problem or not rating.generates:
        return rating.problem or "It does not generate text."
    speeds = [way.estimate.decode_tps for way in rating.ways if way.fits and way.estimate]
    if speeds:
        return f"At best {rough_rate(max(speeds))} tokens a second, by estimate."
    least = min(rating.ways, key=lambda way: way.peak_bytes)
    return f"It does not fit: {least.label} needs {format_bytes(least.peak_bytes)}."


def _flatten(rating: "Rating", way: "Way") -> dict[str, object]:
    return {
        "model": rating.model,
        "parameters": rating.parameters,
        "quant": way.quant,
        "formats": way.label,
        "peak_bytes": way.peak_bytes,
        "fits": way.fits,
        "estimated_decode_tps": way.estimate and way.estimate.decode_tps,
        "estimated_prefill_tps": way.estimate and way.estimate.prefill_tps,
    }
