"""Writes a grammar in llguidance's Lark, in which special tokens are not text."""

import json
import re
from typing import Any

from numadeck.errors import SettingsError
from numadeck.text.tokenizer import Tokenizer

# A model that may put white space anywhere can go on doing so for ever.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def cannot_enforce(what: str, reason: str, option: str) -> SettingsError:
    cause = f"{what} cannot be enforced: {reason.strip().rstrip('.')[:400]}."
    return SettingsError(cause, "Simplify it, or leave that part out.", setting=option)


class Lark:
    """Each method returns an expression, and adds the rules that it needs."""

    TEXT, SPACE = "TEXT", "SPACE?"

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules = ["TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,3}/"]
        self._inner: list[dict[str, Any]] = []

    def finish(self, start: str) -> str:
        source = "\n".join([f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": source}, *self._inner]})

    def rule(self, expression: str, *, is_lazy: bool = False) -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' * is_lazy}: {expression.strip() or json.dumps('')}")
        return name

    def literal(self, text: str) -> str:
        return " ".join(map(_spelled, self._pieces(text)))

    def until(self, end: str, pattern: str = "") -> str:
        """Any text, or one that matches the pattern, up to the first `end` and with it."""
        first, *rest = self._pieces(end)
        text = self.TEXT
        if pattern:
            self._rules.append(f"{(text := f'TEXT{len(self._rules)}')}: {pattern}")
        reached = f"{text} {_spelled(first)}"
        reached = self.rule(reached, is_lazy=True) if isinstance(first, str) else reached
        return " ".join([reached, *map(_spelled, rest)])

    def json(self, schema: Any) -> str:
        whole = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return self._embed("json_schema", whole | {"x-guidance": _JSON_LAYOUT})

    def lark(self, source: str) -> str:
        return self._embed("lark_grammar", source)

    def _embed(self, kind: str, source: object) -> str:
        self._inner.append({"name": (name := f"inner{len(self._inner)}"), kind: source})
        return f"@{name}"

    def _pieces(self, text: str) -> list[str | int]:
        tokenizer = self._tokenizer
        tokens = tokenizer.special_ids.intersection(tokenizer.encode(text, add_special=False))
        special = {tokenizer.spelling(token): token for token in tokens}
        pieces = re.split(f"({'|'.join(map(re.escape, special))})", text) if special else [text]
        return [special.get(piece, piece) for piece in pieces if piece]


def as_pattern(regex: str) -> str:
    """Between Lark's slashes."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    escaped = re.sub(r"(?s)\\.|[/\n\r]", lambda found: escapes.get(found[0], found[0]), regex)
    return f"/{escaped}/"


def _spelled(piece: str | int) -> str:
    return f"<[{piece}]>" if isinstance(piece, int) else json.dumps(piece, ensure_ascii=False)
