"""Markdown that grows at its end, parsed at a cost that does not grow with it."""

from collections.abc import Sequence

from markdown_it.token import Token

from numadeck_gui.model.markdown import PARSER, Part, as_continuation, parts_of

# A longer block is cut at a line, an item or a row, and what came before is never parsed again.
_MOST_OPEN_CHARACTERS = 2500
_MOST_OPEN_CODE = 900  # Colouring it costs far more than parsing.


class GrowingMarkdown:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.length = 0  # Of all the text that was added.
        self._settled = 0  # So many of the parts will not change.
        self._open = ""
        self._is_within_code = False

    def add(self, text: str) -> int:
        """Returns the index of the first part that may have changed."""
        self.length += len(text)
        self._open += text.replace("\r", "")
        first = self._settled
        del self.parts[first:]
        tokens = PARSER.parse(self._open)
        # A last line that is unfinished may yet turn out to belong to the block before it.
        whole_lines = self._open.count("\n")
        starts = [at for at, line in _starts(tokens, level=0) if line < whole_lines]
        if len(starts) > 1:
            line = _first_line(tokens[starts[-1]])
            self._settle(tokens[: starts[-1]], self._open.split("\n", line)[-1])
            tokens = tokens[starts[-1] :]
        elif len(self._open) > _MOST_OPEN_CHARACTERS or self._is_long_code(tokens):
            self._cut(tokens)
            tokens = PARSER.parse(self._open)
        self.parts += self._parts(tokens)
        return first

    def _is_long_code(self, tokens: Sequence[Token]) -> bool:
        code = tokens[0].content if tokens and tokens[0].type == "fence" else ""
        return len(code) > _MOST_OPEN_CODE and code.count("\n") > 4

    def _parts(self, tokens: Sequence[Token]) -> list[Part]:
        parts = list(parts_of(tokens))
        return as_continuation(parts) if self._is_within_code else parts

    def _settle(self, tokens: Sequence[Token], rest: str, *, is_within_code: bool = False) -> None:
        self.parts += self._parts(tokens)
        self._settled, self._open, self._is_within_code = len(self.parts), rest, is_within_code

    def _cut(self, tokens: Sequence[Token]) -> None:
        """Settles most of one long block, and repeats its opening for the rest."""
        lines = self._open.split("\n")
        kind, first = (tokens[0].type, _first_line(tokens[0])) if tokens else ("", 0)
        opening = lines[first : first + {"fence": 1, "table_open": 2}.get(kind, 0)]
        earliest, cut = first + len(opening) + 1, len(lines) - 2
        if kind.endswith("list_open"):
            items = [line for _, line in _starts(tokens, level=1) if line <= cut]
            if (cut := items[-1] if items else 0) >= earliest and kind == "ordered_list_open":
                number = int(tokens[0].attrs.get("start", 1)) + len(items) - 1
                lines[cut] = f"{number}{lines[cut].lstrip().lstrip('0123456789')}"
            elif cut < earliest and len(self._open) <= 4 * _MOST_OPEN_CHARACTERS:
                return  # One item, which is better left whole.
        elif kind == "fence":
            # Colours start afresh at a cut, so an unindented line is the best place.
            cut = min(cut, (tokens[0].map or [0, 0])[1] - 2)
            flush = (at for at in range(cut, (earliest + cut) // 2, -1) if lines[at][:1].isalpha())
            cut = next(flush, cut)
        if cut >= earliest:
            head, rest = "\n".join(lines[:cut]) + "\n", lines[cut:]
        else:
            end = self._open.rfind(" ", _MOST_OPEN_CHARACTERS // 2, -1) + 1 or len(self._open) - 1
            head, rest = self._open[:end], [self._open[end:]]
        is_code = kind in ("fence", "code_block")
        self._settle(PARSER.parse(head), "\n".join([*opening, *rest]), is_within_code=is_code)


def _first_line(token: Token) -> int:
    return token.map[0] if token.map else 0


def _starts(tokens: Sequence[Token], level: int) -> list[tuple[int, int]]:
    """The index and line of each block at one depth."""
    return [(at, each.map[0]) for at, each in enumerate(tokens) if each.level == level and each.map]
