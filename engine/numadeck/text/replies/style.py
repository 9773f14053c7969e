"""How one model marks its reasoning and its calls, and what its template can do about them."""

from collections.abc import Callable
from dataclasses import dataclass

from numadeck.text.replies import call_formats, thoughts
from numadeck.text.replies.call_formats import CallFormat
from numadeck.text.replies.declaration import Declaration, FieldSpec, mark, region
from numadeck.text.replies.parser import CALLS, TEXT
from numadeck.text.replies.thoughts import Thoughts


@dataclass(frozen=True)
class ReplyStyle:
    thoughts: Thoughts | None  # None if nothing shows that the model reasons.
    calls: CallFormat | None  # None if its template has no format that is known.
    stated: Declaration | None  # The checkpoint's own `response_template`.

    @classmethod
    def of(
        cls, source: str, has_token: Callable[[str], bool], stated: Declaration | None
    ) -> "ReplyStyle":
        named = (each for clue, each in thoughts.KNOWN.items() if clue in source)
        known = (each for clue, each in reversed(thoughts.KNOWN.items()) if has_token(clue))
        formats = (
            each for each in call_formats.KNOWN if all(clue in source for clue in each.clues)
        )
        return cls(next(named, None) or next(known, None), next(formats, None), stated)

    def declaration(self, calls: CallFormat | None, *, strips: bool) -> Declaration:
        """`calls` is the format in which the model was asked to call, unless that is its own."""
        if self.stated and calls is None:
            return self.stated
        marks, calls = self.thoughts or thoughts.THINK, calls or self.calls
        regions = [marks.region, region(TEXT, FieldSpec(content_args={"strip": strips}))]
        regions += [region(CALLS, calls.field)] if calls else []
        skipped = "|".join(filter(None, (marks.skipped, calls.skipped if calls else "")))
        return Declaration(tuple(regions), skipped=mark(None, skipped or None))
