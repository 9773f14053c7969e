"""Runs as JSON or CSV."""

import csv
import io
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from numadeck.errors import SettingsError
from numadeck.protocol.runs import Run
from numadeck.records.history import VERSION
from numadeck.storage import write_atomically

_FIRST = ("id", "kind", "time", "model", "random_weights")
_LAST = ("machine", "version", "settings", "samples")
# Some spreadsheets also take the full-width forms.
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def export_runs(runs: Sequence[Run], path: Path) -> None:
    """The suffix, .json or .csv, chooses the format."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        content = msgspec.json.format(msgspec.json.encode({"version": VERSION, "runs": runs}))
    elif suffix == ".csv":
        content = _csv(runs).encode("utf-8-sig")  # Excel needs the mark to read UTF-8.
    else:
        raise SettingsError(f"{path} names no export format.", "End it with .json or .csv.")
    write_atomically(path, content)


def _csv(runs: Sequence[Run]) -> str:
    rows = [row for run in runs for row in _rows(run)]
    between = dict.fromkeys(key for row in rows for key in row if key not in (*_FIRST, *_LAST))
    text = io.StringIO()
    # Quoting all text keeps it in one cell where a locale splits at semicolons.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    columns = [*_FIRST, *between, *_LAST]
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(key, "")) for key in columns] for row in rows)
    return text.getvalue()


def _rows(run: Run) -> Iterator[dict[str, object]]:
    """One for the run, then one for each trial of a search or point of a sweep."""
    shared = {
        "id": run.id,
        "kind": run.kind,
        "time": datetime.fromtimestamp(run.time_s, UTC).isoformat(timespec="seconds"),
        "model": run.model,
        "random_weights": run.random_weights,
        "machine": run.machine,
        "version": run.version,
    }
    yield {**run.setup, **run.metrics, **shared, **_as_json(run.settings, run.samples)}
    for trial in run.tune.trials if run.tune else ():
        samples = {"decode_tps": trial.decode_samples, "prefill_tps": trial.prefill_samples}
        yield {
            **trial.setup,
            **{key: estimate.value for key, estimate in trial.estimates.items() if estimate},
            **shared,
            **_as_json(trial.settings, samples),
            "kind": "trial",
            "peak_bytes": trial.peak_bytes,
            "status": trial.status,
        }
    if sweep := run.sweep:
        for point in sweep.points:
            values = zip(sweep.request.axes, point.values, strict=True)
            rates = {"decode_tps": point.decode_tps, "prefill_tps": point.prefill_tps}
            yield {
                **run.setup,
                **{key: rate.value for key, rate in rates.items() if rate},
                **shared,
                **{axis.name: value for axis, value in values},
                "kind": "point",
            }


def _as_json(settings: object, samples: object) -> dict[str, str]:
    encode = msgspec.json.encode
    return {"settings": encode(settings).decode(), "samples": encode(samples).decode()}


def _inert(cell: object) -> object:
    """An apostrophe makes a spreadsheet show what follows as text."""
    if isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell[:1].isspace()):
        return f"'{cell}"
    return cell
