"""A `response_template`, as transformers defines it: the regions of a reply and their marks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec
import regex

from numadeck import limits
from numadeck.errors import PromptError
from numadeck.text.replies.contents import PARSERS

_Literals = str | list[str] | None


class FieldSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    open: _Literals = None
    open_pattern: str | None = None
    close: _Literals = None
    close_pattern: str | None = None
    content: str = "text"
    content_args: dict[str, Any] = {}
    repeats: bool = False
    join: str | None = None
    optional: bool = True
    transform: Any = None
    transform_each: bool = False


class _TemplateSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    fields: dict[str, FieldSpec]
    version: Literal[1] = 1
    defaults: dict[str, Any] = {}
    start_anchor: _Literals = None
    start_anchor_pattern: str | None = None


@dataclass(frozen=True)
class Mark:
    pattern: regex.Pattern[str]
    can_grow: bool  # More text could make a match longer.
    source: str

    def after_last(self, text: str) -> str:
        """What follows its last match, if it has one."""
        try:
            ends = [
                found.end()
                for found in self.pattern.finditer(text, timeout=limits.TEMPLATE_SECONDS)
            ]
        except TimeoutError:
            raise too_slow() from None
        return text[ends[-1] :] if ends else ""


@dataclass(frozen=True)
class Region:
    name: str
    spec: FieldSpec
    open: Mark | None  # None for the region that takes whatever is in no other.
    close: Mark | None
    only_leads: bool = False  # Its mark is plain text once the answer has begun.


@dataclass(frozen=True)
class Declaration:
    regions: tuple[Region, ...]
    anchor: Mark | None = None  # Where the assistant's message begins in a prompt.
    skipped: Mark | None = None  # Marks between regions that belong to none.

    def mentions(self, spelling: str) -> bool:
        return bool(spelling) and spelling in self._spelled

    @cached_property
    def _spelled(self) -> str:
        marks = [self.skipped, *(each for own in self.regions for each in (own.open, own.close))]
        sources = [mark.source for mark in marks if mark]
        sources += [repr(region.spec.content_args) for region in self.regions]
        return " ".join(sources).replace("\\", "")


def too_slow() -> PromptError:
    return PromptError(
        "A pattern in the model's response_template takes too long.",
        "Repair or remove it in tokenizer_config.json.",
    )


def mark(literals: _Literals, pattern: str | None = None) -> Mark | None:
    if literals is not None and pattern is not None:
        raise ValueError("a mark is given both as text and as a pattern")
    if pattern is not None:
        return Mark(regex.compile(pattern, regex.DOTALL), True, pattern)
    if literals is None:
        return None
    texts = sorted({literals} if isinstance(literals, str) else set(literals), key=len)[::-1]
    if not texts or not all(texts):
        raise ValueError("a mark is empty")
    can_grow = any(long != short and long.startswith(short) for long in texts for short in texts)
    return Mark(regex.compile("|".join(map(regex.escape, texts))), can_grow, " ".join(texts))


def region(name: str, spec: FieldSpec, *, only_leads: bool = False) -> Region:
    if spec.content not in PARSERS:
        raise ValueError(f"{name} has the unknown content {spec.content!r}")
    opening, closing = mark(spec.open, spec.open_pattern), mark(spec.close, spec.close_pattern)
    return Region(name, spec, opening, closing, only_leads)


def read_declaration(stated: object) -> Declaration:
    """Raises `ValueError` with the reason."""
    try:
        spec = msgspec.convert(stated, _TemplateSpec)
        regions = tuple(region(name, field) for name, field in spec.fields.items())
        anchor = mark(spec.start_anchor, spec.start_anchor_pattern)
    except (msgspec.ValidationError, regex.error) as error:
        raise ValueError(str(error)) from None
    if anchor is None or not regions:
        raise ValueError("it needs fields and a start_anchor")
    if sum(each.open is None for each in regions) > 1:
        raise ValueError("more than one field has no opening mark")
    return Declaration(regions, anchor)
