"""A reply as blocks that open, grow and close, which is how Responses and Anthropic stream it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from numadeck.http.call import Call
from numadeck.http.protocols.asking import ChatBody
from numadeck.protocol.results import ReplyStats
from numadeck.settings.chat import ToolCall

Kind = Literal["reasoning", "text", "call"]
Change = Literal["opened", "grew", "closed"]


@dataclass
class Block:
    index: int
    kind: Kind
    call: ToolCall | None
    text: str = ""  # For a call, its arguments.
    added: str = ""


class BlockReply:
    def __init__(self, call: Call, body: ChatBody) -> None:
        [opening] = body.open(call)
        self.prompt_tokens = len(opening.tokens)
        self._pieces = call.pieces([opening], body.sampling(call.runner.facts.sampling))
        self.blocks: list[Block] = []
        self.tokens: list[int] = []
        self.reasoning_tokens = 0
        self.stats: ReplyStats | None = None

    @property
    def is_cut(self) -> bool:
        return self.stats is not None and self.stats.finish_reason == "length"

    def changes(self) -> Iterator[tuple[Change, Block]]:
        block = None
        for kind, text, call in self._parts():
            if block is None or block.kind != kind or call:
                if block:
                    yield "closed", block
                self.blocks.append(block := Block(len(self.blocks), kind, call))
                yield "opened", block
            block.text, block.added = block.text + text, text
            yield "grew", block
        if block:
            yield "closed", block

    def _parts(self) -> Iterator[tuple[Kind, str, ToolCall | None]]:
        for _, piece in self._pieces:
            self.tokens += piece.tokens
            self.stats = piece.stats
            if piece.reasoning:
                self.reasoning_tokens = len(self.tokens)
                yield "reasoning", piece.reasoning, None
            if piece.text:
                yield "text", piece.text, None
            for call in piece.tool_calls:
                yield "call", json.dumps(call.arguments, ensure_ascii=False), call
