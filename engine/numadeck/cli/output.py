"""Results on standard output. Text is always printed as it is, never as markup."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from rich.table import Table

_UNWRAPPED = 400


def print_json(report: Mapping[str, object]) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(report) + b"\n")
    sys.stdout.flush()


def print_facts(title: str, facts: Mapping[str, object]) -> None:
    """Names beside values. Empty values are left out."""
    from rich.table import Table

    table = Table(box=None, show_header=False)
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    _print(title, table, [fact for fact in facts.items() if fact[1] not in (None, "")])


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose name starts with ">" is aligned right. Without rows, nothing is printed."""
    from rich.table import Table

    table = Table(box=None, header_style="dim")
    for name in columns:
        justify = name.startswith(">")
        table.add_column(name.lstrip(">"), justify="right" if justify else "left", overflow="fold")
    _print(title, table, rows)


def _print(title: str, table: "Table", rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console

    for row in rows:
        table.add_row(*map(str, row))
    if table.row_count:
        width = None if sys.stdout.isatty() else _UNWRAPPED
        console = Console(markup=False, emoji=False, highlight=False, width=width)
        console.print(title, style="bold")
        console.print(table)
        console.print()
