"""Runs as one HTML page, which needs no script, network or other file."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import numadeck
from numadeck.bundled import resource
from numadeck.protocol import figures
from numadeck.protocol.runs import Run
from numadeck.records import comparing
from numadeck.storage import write_atomically
from numadeck.units import format_bytes

MOST_RUNS = 50


def write_report(runs: Sequence[Run], path: Path) -> None:
    import jinja2

    pages = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters |= {
        "bytes": format_bytes,
        "number": figures.plain_number,
        "with_error": figures.with_error,
        "limit": figures.round_limit,
        "kl_in_words": figures.describe_kl,
        "facts": comparing.facts_of,
        "rate": comparing.rate_of,
        "command": comparing.command_for,
        "when": lambda time_s: f"{datetime.fromtimestamp(time_s, UTC):%Y-%m-%d %H:%M} UTC",
    }
    template = pages.from_string(resource("templates", "report.html").read_text(encoding="utf-8"))
    page = template.render(
        runs=runs,
        machines={run.machine: run.nodes for run in sorted(runs, key=lambda run: len(run.nodes))},
        differences=comparing.differences(runs),
        labels=comparing.labels(runs),
        version=numadeck.__version__,
    )
    write_atomically(path, page.lstrip().encode())
