"""Markdown as a flat list of parts to draw. HTML is never parsed, so it stays text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token

# A reference's definition would vanish from a reply that is parsed a block at a time.
PARSER = MarkdownIt("js-default", {"breaks": True}).disable("reference")
_WEB_ADDRESS = re.compile(r"https?://[^\s<>\"]*[^\s<>\".,;:!?'*)\]]", re.IGNORECASE)
_IS_WEB = re.compile(r"https?://", re.IGNORECASE).match
_STYLES = {"strong": "is_bold", "em": "is_italic", "s": "is_struck"}


class Span(NamedTuple):
    text: str
    is_bold: bool = False
    is_italic: bool = False
    is_struck: bool = False
    is_code: bool = False
    is_aside: bool = False
    link: str = ""  # Only ever http or https.


Spans = tuple[Span, ...]


@dataclass(frozen=True)
class Paragraph:
    spans: Spans
    depth: int = 0  # Of the lists around it.
    quotes: int = 0
    marker: str = ""  # A bullet or number, if it starts a list's item.
    heading: int = 0
    is_tight: bool = False


@dataclass(frozen=True)
class Table:
    rows: tuple[tuple[Spans, ...], ...]  # The first is the header.
    alignments: tuple[str, ...]


@dataclass(frozen=True)
class Code:
    text: str
    language: str = ""
    depth: int = 0
    continues: bool = False  # It is more of the part before it.


@dataclass(frozen=True)
class Rule:
    pass


Part = Paragraph | Table | Code | Rule


def parts_of(tokens: Sequence[Token]) -> Iterator[Part]:
    numbers: list[int | None] = []  # For each list around: its next number, or None for bullets.
    quotes, marker, heading, is_tight = 0, "", 0, False
    stream = iter(tokens)
    for token in stream:
        if marker and token.type not in ("paragraph_open", "heading_open", "inline"):
            yield Paragraph((), len(numbers), quotes, marker, is_tight=True)
            marker = ""
        match token.type:
            case "bullet_list_open":
                numbers.append(None)
            case "ordered_list_open":
                numbers.append(int(token.attrs.get("start", 1)))
            case "bullet_list_close" | "ordered_list_close":
                numbers.pop()
            case "list_item_open" if (number := numbers[-1]) is not None:
                marker, numbers[-1] = f"{number}.", number + 1
            case "list_item_open":
                marker = "•" if len(numbers) % 2 else "◦"
            case "blockquote_open" | "blockquote_close":
                quotes += token.nesting
            case "paragraph_open" | "heading_open":
                heading = int(token.tag[1]) if token.type == "heading_open" else 0
                is_tight = token.hidden
            case "inline":
                yield Paragraph(_spans(token), len(numbers), quotes, marker, heading, is_tight)
                marker = ""
            case "fence" | "code_block":
                language = "".join(token.info.split()[:1])
                yield Code(token.content.removesuffix("\n"), language, len(numbers))
            case "hr":
                yield Rule()
            case "table_open":
                yield _table(stream)


def _table(stream: Iterator[Token]) -> Table:
    rows: list[list[Spans]] = []
    alignments = []
    while (token := next(stream)).type != "table_close":
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "th_open":
            alignments.append(str(token.attrs.get("style", "")).removeprefix("text-align:"))
        elif token.type == "inline":
            rows[-1].append(_spans(token))
    return Table(tuple(map(tuple, rows)), tuple(alignments))


def _spans(inline: Token) -> Spans:
    spans: list[Span] = []
    look, address, link_start = Span(""), "", 0
    for token in inline.children or ():
        if token.tag in _STYLES:
            look = look._replace(**{_STYLES[token.tag]: token.nesting > 0})  # type: ignore[arg-type]
        elif token.type == "link_open":
            address, link_start = str(token.attrs["href"]), len(spans)
            look = look._replace(link=address if _IS_WEB(address) else "")
        elif token.type == "link_close":
            look = look._replace(link="")
            if "".join(span.text for span in spans[link_start:]) != address:
                spans.append(_address(address))
        elif token.type == "image":
            source = str(token.attrs["src"])
            text, link = f"[Image: {token.content}]", source if _IS_WEB(source) else ""
            spans += [look._replace(text=text, link=link), _address(source)]
        elif token.type in ("softbreak", "hardbreak"):
            spans.append(look._replace(text="\n"))
        elif token.type == "text" and not look.link:
            spans += _with_bare_links(look, token.content)
        else:
            spans.append(look._replace(text=token.content, is_code=token.type == "code_inline"))
    return tuple(span for span in spans if span.text)


def _address(address: str) -> Span:
    """A link's words can name another place than it leads to."""
    return Span(f" ({address if len(address) <= 120 else address[:119] + '…'})", is_aside=True)


def _with_bare_links(look: Span, text: str) -> Iterator[Span]:
    done = 0
    for found in _WEB_ADDRESS.finditer(text):
        yield look._replace(text=text[done : found.start()])
        yield look._replace(text=found[0], link=found[0])
        done = found.end()
    yield look._replace(text=text[done:])


def as_continuation(parts: list[Part]) -> list[Part]:
    """The parts of a text that was cut inside a block of code."""
    if parts and isinstance(parts[0], Code):
        return [replace(parts[0], continues=True), *parts[1:]]
    return parts
