"""A versioned SQLite file that several processes can share."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numadeck.errors import StorageError

_BUSY_S = 10.0


@dataclass(frozen=True)
class Database:
    """Holds no connection, so any thread may use it. Every failure is a `StorageError`."""

    title: str
    path: Path
    version: int
    schema: Sequence[str]

    def select(self, query: str, values: Sequence[object] | Mapping[str, object]) -> list[Any]:
        """No rows while nothing has been stored."""
        if not self.path.exists():
            return []
        with self._transaction("BEGIN") as database:
            return database.execute(query, values).fetchall() if _has_tables(database) else []

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        # A writer takes its lock first: two readers that both upgrade would deadlock.
        with self._transaction("BEGIN IMMEDIATE") as database:
            if not _has_tables(database):
                for statement in (*self.schema, f"PRAGMA user_version = {self.version}"):
                    database.execute(statement)
            yield database

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            connection = sqlite3.connect(self.path, timeout=_BUSY_S, isolation_level=None)
            with closing(connection) as database:
                database.execute("PRAGMA secure_delete = ON")
                database.execute(begin)
                self._check_version(database)
                yield database
                database.execute("COMMIT")
        except (OSError, sqlite3.OperationalError) as error:
            raise StorageError(
                f"{self.title} {self.path} cannot be used: {error}.",
                "Check its permissions and the free space, and close any tool that locks it.",
            ) from None
        except sqlite3.DatabaseError as error:
            raise self._damaged(str(error)) from None

    def _check_version(self, database: sqlite3.Connection) -> None:
        [version] = database.execute("PRAGMA user_version").fetchone()
        if version > self.version:
            raise StorageError(
                f"{self.title} {self.path} has version {version}, from a newer numadeck.",
                "It was left as it is. Upgrade numadeck to use it.",
            )
        if version < 1 and _has_tables(database):
            raise self._damaged("it is another program's database")

    def _damaged(self, reason: str) -> StorageError:
        return StorageError(
            f"{self.title} {self.path} is damaged: {reason}.",
            "It was left as it is. Move it away to start a new one.",
        )


def _has_tables(database: sqlite3.Connection) -> bool:
    return database.execute("SELECT 1 FROM sqlite_master").fetchone() is not None
