"""The conversations. Turns are saved one by one, so two windows can add to the same one."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import msgspec

from numadeck.errors import NumadeckError, StorageError
from numadeck.folders import user_folder
from numadeck.protocol.results import TokenNote
from numadeck.records.conversation import Conversation, Turn
from numadeck.records.database import Database

VERSION = 1
_MOST_SEARCH_WORDS = 16
_SCHEMA = (
    "CREATE TABLE conversations (id TEXT PRIMARY KEY, title TEXT NOT NULL, "
    "system_prompt TEXT NOT NULL, left_out INTEGER NOT NULL, time_s REAL NOT NULL)",
    # `words` is for searching: SQLite itself folds the case of ASCII letters only.
    "CREATE TABLE turns (id TEXT PRIMARY KEY, conversation TEXT NOT NULL, words TEXT NOT NULL, "
    "turn TEXT NOT NULL)",
    "CREATE INDEX turns_by_conversation ON turns (conversation)",
    # A row for each stretch of a reply, in order.
    "CREATE TABLE tokens (turn TEXT NOT NULL, notes TEXT NOT NULL)",
    "CREATE INDEX tokens_by_turn ON tokens (turn)",
)
_ITS_TURNS = "(SELECT id FROM turns WHERE conversation = ?)"

Amendable = Literal["title", "system_prompt", "left_out"]
Notes = Mapping[str, Sequence[TokenNote]]  # By the ids of turns.
_Value = TypeVar("_Value")


class Listed(NamedTuple):
    id: str
    title: str
    time_s: float


class ChatStore:
    def __init__(self, path: Path | None = None) -> None:
        self.path = path or user_folder("data") / "chats.sqlite"
        self._database = Database("The chat store", self.path, VERSION, _SCHEMA)

    def stamp(self) -> tuple[int, int]:
        """Changes with every write, by any process."""
        try:
            with self.path.open("rb") as file:  # SQLite counts its commits in the header.
                return int.from_bytes(file.read(28)[24:]), self.path.stat().st_ino
        except OSError:
            return 0, 0

    def listed(self, search: str = "") -> list[Listed]:
        """The latest first. Each word must be in the title, or in some prompt or reply."""
        query = "SELECT id, title, time_s FROM conversations ORDER BY time_s DESC"
        found = [Listed(*row) for row in self._database.select(query, ())]
        for word in search.casefold().split()[:_MOST_SEARCH_WORDS]:
            query = "SELECT DISTINCT conversation FROM turns WHERE instr(words, ?)"
            ids = {id for (id,) in self._database.select(query, (word,))}
            found = [each for each in found if each.id in ids or word in each.title.casefold()]
        return found

    def read(self, id: str) -> Conversation | None:
        for row in self._database.select("SELECT * FROM conversations WHERE id = ?", (id,)):
            query = "SELECT turn FROM turns WHERE conversation = ? ORDER BY rowid"
            turns = [self._decode(text, Turn) for (text,) in self._database.select(query, (id,))]
            return Conversation(*row, turns=turns)  # type: ignore[misc]
        return None

    def notes(self, turns: Iterable[str]) -> dict[str, list[TokenNote]]:
        query = "SELECT notes FROM tokens WHERE turn = ? ORDER BY rowid"
        return {
            turn: [
                note
                for (text,) in self._database.select(query, (turn,))
                for note in self._decode(text, list[TokenNote])
            ]
            for turn in turns
        }

    def save(self, conversation: Conversation, changed: Sequence[Turn], notes: Notes) -> None:
        """Adds the notes. Where the store lacks the conversation, all its turns are saved."""
        own = conversation
        with suppress(OSError):  # The write will say what is wrong.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not self.path.exists():
                self.path.touch(0o600)
        with self._database.writing() as database:
            update = "UPDATE conversations SET time_s = ? WHERE id = ?"
            if not database.execute(update, (own.time_s, own.id)).rowcount:
                row = own.id, own.title, own.system_prompt, own.left_out, own.time_s
                database.execute("INSERT INTO conversations VALUES (?, ?, ?, ?, ?)", row)
                changed = own.turns
            database.executemany(
                "INSERT INTO turns VALUES (?, ?, ?, ?) "
                "ON CONFLICT (id) DO UPDATE SET words = excluded.words, turn = excluded.turn",
                ((turn.id, own.id, _words(turn), _encode(turn)) for turn in changed),
            )
            rows = ((turn, _encode(each)) for turn, each in notes.items() if each)
            database.executemany("INSERT INTO tokens VALUES (?, ?)", rows)

    def take_back(self, id: str, turns: Sequence[str]) -> None:
        """Removes turns that got no reply, and the conversation if it has no others."""
        with self._database.writing() as database:
            database.executemany("DELETE FROM turns WHERE id = ?", zip(turns, strict=True))
            database.executemany("DELETE FROM tokens WHERE turn = ?", zip(turns, strict=True))
            empty = f"DELETE FROM conversations WHERE id = ? AND NOT EXISTS {_ITS_TURNS}"
            database.execute(empty, (id, id))

    def amend(self, id: str, field: Amendable, value: str | int) -> None:
        with self._database.writing() as database:
            database.execute(f"UPDATE conversations SET {field} = ? WHERE id = ?", (value, id))

    def delete(self, id: str) -> tuple[Conversation, Notes] | None:
        """Erases it from the file, and returns what `save` needs to bring it back."""
        conversation, notes = None, {}
        with suppress(StorageError):  # One that cannot be read can still be deleted.
            conversation = self.read(id)
            notes = self.notes(turn.id for turn in conversation.turns) if conversation else {}
        with self._database.writing() as database:
            database.execute(f"DELETE FROM tokens WHERE turn IN {_ITS_TURNS}", (id,))
            database.execute("DELETE FROM turns WHERE conversation = ?", (id,))
            database.execute("DELETE FROM conversations WHERE id = ?", (id,))
        return (conversation, notes) if conversation else None

    def _decode(self, text: str, kind: type[_Value]) -> _Value:
        try:
            return msgspec.json.decode(text, type=kind)
        except (msgspec.DecodeError, TypeError, NumadeckError) as error:
            raise StorageError(
                f"A conversation in {self.path} cannot be read: {error}.", "It was left as it is."
            ) from None


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _words(turn: Turn) -> str:
    names = (each.name for each in turn.attachments)
    return "\n".join((turn.prompt, turn.reply.text, *names)).casefold()
