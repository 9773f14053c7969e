"""`numadeck quality`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from numadeck.cli.flags import AsJson, model_argument
from numadeck.cli.output import print_facts, print_json, print_table
from numadeck.monitor import Monitor
from numadeck.protocol.figures import describe_kl
from numadeck.protocol.quality_report import DEFAULT_TOKENS, MOST_TOKENS, Estimate, QualityReport
from numadeck.settings import Settings
from numadeck.units import format_bytes

_WORST = 8
_TOKENS_BEFORE = 6


def quality(
    model: Annotated[str, model_argument()],
    settings: Settings,
    monitor: Monitor,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own text, instead of the bundled one.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="The file's encoding. By default, detected.")
    ] = None,
    tokens: Annotated[
        int, typer.Option(min=2, max=MOST_TOKENS, help="The most tokens to read.")
    ] = DEFAULT_TOKENS,
    layers: Annotated[bool, typer.Option("--layers", help="List every layer's error.")] = False,
    as_json: AsJson = False,
) -> None:
    """Measure what the formats lose against the source weights, one layer at a time."""
    from numadeck.text_files import read_text_file
    from numadeck.tuning.quality import measure_quality
    from numadeck.tuning.recording import Recorder

    content, guess = read_text_file(text, encoding) if text else (None, None)
    if guess:
        monitor.warn(f"{text} is not UTF-8 and is read as {guess}; --encoding overrides that.")
    report, prepared = measure_quality(
        settings, monitor, content, text.name if text else "", tokens
    )
    Recorder(monitor).quality(prepared.preview, report, tokens, text is not None)
    setup = {"model": prepared.preview.name, **prepared.preview.setup}
    if as_json:
        print_json(_flatten(report) | {"setup": setup})
        return
    shown = {key: setup[key] for key in ("model", "backend", "quant", "head_quant", "kv")}
    print_facts("Setup", shown | {"weights": format_bytes(report.weight_bytes)})
    _print_report(report, layers)


def _flatten(report: QualityReport) -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in msgspec.structs.asdict(report).items():
        if isinstance(value, Estimate):
            flat |= {key: value.value, f"{key}_error": value.error}
        elif key in ("tokens", "weight_errors"):
            flat[key] = [msgspec.structs.asdict(each) for each in value]
        else:
            flat[key] = value
    return flat | {"role_errors": report.role_errors}


def _print_report(report: QualityReport, lists_layers: bool) -> None:
    own, source = report.perplexity, report.source_perplexity
    print_facts(
        f"Over {report.predicted_tokens:,} tokens of {report.text_name}",
        {
            "KL divergence": f"{report.kl.value:.5f} ± {report.kl.error:.5f}",
            "in words": describe_kl(report.kl.value),
            "same top token": f"{report.top1.value:.1%} ± {report.top1.error:.1%}",
            "perplexity": f"{own.value:,.2f} ± {own.error:,.2f}",
            "source perplexity": f"{source.value:,.2f} ± {source.error:,.2f}",
        },
    )
    roles = report.role_errors
    print_table("Error by role", ("Role", ">Error"), [(k, f"{v:.2%}") for k, v in roles.items()])
    if lists_layers:
        errors = {(each.layer, each.role): f"{each.error:.2%}" for each in report.weight_errors}
        inner = [role for role in roles if role not in ("embedding", "head")]
        rows = [
            (layer, f"{drift:.2%}", *(errors.get((layer, role), "") for role in inner))
            for layer, drift in enumerate(report.layer_errors)
        ]
        print_table("Error by layer", (">Layer", ">Drift", *(f">{role}" for role in inner)), rows)
    tokens = report.tokens
    differing = [at for at, token in enumerate(tokens) if not token.agrees]
    print_table(
        "Largest differences",
        ("After", "Source expects", "Model expects", ">KL"),
        [
            (
                repr("".join(each.text for each in tokens[max(0, at - _TOKENS_BEFORE) : at])),
                repr(tokens[at].source_choice),
                repr(tokens[at].choice),
                f"{tokens[at].kl:.3f}",
            )
            for at in sorted(differing, key=lambda at: -(tokens[at].kl or 0))[:_WORST]
        ],
    )
