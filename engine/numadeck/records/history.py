"""Every run, in one SQLite file that several processes can share."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from numadeck.errors import NumadeckError, StorageError
from numadeck.folders import user_folder
from numadeck.monitor import Monitor
from numadeck.protocol.runs import Run, RunKind

VERSION = 1
_BUSY_S = 10.0
_SCHEMA = (
    "CREATE TABLE runs (id TEXT PRIMARY KEY, kind TEXT NOT NULL, time_s REAL NOT NULL, "
    "model TEXT NOT NULL, run TEXT NOT NULL)",
    "CREATE INDEX runs_by_time ON runs (time_s)",
    f"PRAGMA user_version = {VERSION}",
)


class History:
    """Holds no connection, so any thread may use it. Every failure is a `StorageError`."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or user_folder("data") / "history.sqlite"

    def save(self, run: Run) -> None:
        """Add a run, or replace the one with its id."""
        row = run.id, run.kind, run.time_s, run.model, msgspec.json.encode(run).decode()
        with self._transaction(writes=True) as database:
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
        with self._transaction(writes=True) as database:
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
        if not self.path.exists():
            return []
        with self._transaction(writes=False) as database:
            return database.execute(query, values).fetchall() if _has_tables(database) else []

    def _decode(self, id: str, text: str) -> Run:
        try:
            return msgspec.json.decode(text, type=Run)
        except (msgspec.DecodeError, TypeError, NumadeckError) as error:
            raise StorageError(f"Run {id} in {self.path} cannot be read: {error}.") from None

    @contextmanager
    def _transaction(self, *, writes: bool) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            connection = sqlite3.connect(self.path, timeout=_BUSY_S, isolation_level=None)
            with closing(connection) as database:
                # A writer takes its lock first: two readers that both upgrade would deadlock.
                database.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                self._check_version(database)
                if writes and not _has_tables(database):
                    for statement in _SCHEMA:
                        database.execute(statement)
                yield database
                database.execute("COMMIT")
        except (OSError, sqlite3.OperationalError) as error:
            raise StorageError(
                f"The history {self.path} cannot be used: {error}.",
                "Check its permissions and the free space, and close any tool that locks it.",
            ) from None
        except sqlite3.DatabaseError as error:
            raise self._damaged(str(error)) from None

    def _check_version(self, database: sqlite3.Connection) -> None:
        [version] = database.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise StorageError(
                f"The history {self.path} has version {version}, from a newer numadeck.",
                "It was left as it is. Upgrade numadeck to use it.",
            )
        if version < 1 and _has_tables(database):
            raise self._damaged("it is another program's database")

    def _damaged(self, reason: str) -> StorageError:
        return StorageError(
            f"The history {self.path} is damaged: {reason}.",
            "It was left as it is. Move it away to start a new one.",
        )


def _has_tables(database: sqlite3.Connection) -> bool:
    return database.execute("SELECT 1 FROM sqlite_master").fetchone() is not None
