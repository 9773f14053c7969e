"""Every run, in one SQLite file that several processes can share."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from numadeck.errors import NumadeckError, StorageError
from numadeck.folders import user_folder
from numadeck.monitor import Monitor
from numadeck.protocol.runs import Run, RunKind
from numadeck.records.database import Database

VERSION = 1
_SCHEMA = (
    "CREATE TABLE runs (id TEXT PRIMARY KEY, kind TEXT NOT NULL, time_s REAL NOT NULL, "
    "model TEXT NOT NULL, run TEXT NOT NULL)",
    "CREATE INDEX runs_by_time ON runs (time_s)",
)


class History:
    """Holds no connection, so any thread may use it. Every failure is a `StorageError`."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or user_folder("data") / "history.sqlite"
        self._database = Database("The history", self.path, VERSION, _SCHEMA)

    def save(self, run: Run) -> None:
        """Add a run, or replace the one with its id."""
        row = run.id, run.kind, run.time_s, run.model, msgspec.json.encode(run).decode()
        with self._database.writing() as database:
            database.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?)", row)

    def runs(
        self,
        kind: RunKind | None = None,
        model: str = "",
        limit: int | None = None,
        monitor: Monitor | None = None,
    ) -> list[Run]:
        """The newest first. `model` is part of a name. A damaged entry is a warning."""
        rows = self._select(
            "(:kind IS NULL OR kind = :kind) AND instr(lower(model), lower(:model))",
            {"kind": kind, "model": model, "limit": -1 if limit is None else limit},
        )
        runs = []
        for row in rows:
            try:
                runs.append(self._decode(*row))
            except StorageError as error:
                (monitor or Monitor()).warn(error.cause)
        return runs

    def run(self, id: str) -> Run:
        """By its id, or the start of it."""
        return self._decode(*self._row(id))

    def delete(self, ids: Iterable[str]) -> None:
        """Delete all of these runs, or none if one is unknown."""
        found = [self._row(id)[:1] for id in ids]
        with self._database.writing() as database:
            database.executemany("DELETE FROM runs WHERE id = ?", found)

    def _row(self, id: str) -> tuple[str, str]:
        rows = self._select("instr(id, :id) = 1", {"id": id.strip().lower(), "limit": 2})
        if len(rows) != 1 or not id.strip():
            raise StorageError(
                f"{'More than one' if rows else 'No'} run has an id that starts with {id!r}.",
                "`numadeck history` lists the ids.",
            )
        return rows[0]

    def _select(self, condition: str, values: dict[str, object]) -> list[tuple[str, str]]:
        query = f"SELECT id, run FROM runs WHERE {condition} ORDER BY time_s DESC LIMIT :limit"
        return self._database.select(query, values)

    def _decode(self, id: str, text: str) -> Run:
        try:
            return msgspec.json.decode(text, type=Run)
        except (msgspec.DecodeError, TypeError, NumadeckError) as error:
            raise StorageError(f"Run {id} in {self.path} cannot be read: {error}.") from None
