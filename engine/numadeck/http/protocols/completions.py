"""OpenAI's chat completions and completions."""

import json
import math
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from numadeck.http.call import Call
from numadeck.http.dialects import Json
from numadeck.http.protocols.asking import ChatBody, CompletionBody
from numadeck.protocol.results import Piece, TokenLogprob, joined
from numadeck.runtime.scoring import Scoring


def chat(call: Call, body: ChatBody) -> Iterator[Json]:
    return _ChatAnswer(call, body).objects()


def complete(call: Call, body: CompletionBody) -> Iterator[Json]:
    return _CompletionAnswer(call, body).objects()


class _Answer:
    """`n` choices for each prompt: a stream of chunks, or one object at the end."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, call: Call, body: ChatBody | CompletionBody) -> None:
        self._call, self._body, self._runner = call, body, call.runner
        self._openings = body.open(call)
        self._pieces = call.pieces(
            self._openings, body.sampling(call.runner.facts.sampling), body.n
        )
        self._tokenizer = call.runner.text.require_tokenizer()
        self._calls = Counter[int]()  # Of each choice so far.
        self._heading = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_kind if body.stream else self.whole_kind,
            "created": int(time.time()),
            "model": call.runner.name,
        }

    def objects(self) -> Iterator[Json]:
        """All choices run together, so a stream's chunks interleave, told apart by `index`."""
        body, gathered = self._body, defaultdict[int, list[Piece]](list)
        for index, piece in self._first_pieces():
            if body.stream:
                yield self._heading | {"choices": [self._choice(index, piece)]}
            else:
                gathered[index].append(piece)
        for index, piece in self._pieces:
            # The token that ends a reply is no part of its text.
            shown = [
                each for each in piece.logprobs if each.token not in self._runner.text.stop_ids
            ]
            piece = replace(piece, logprobs=tuple(shown))
            if not body.stream:
                gathered[index].append(piece)
            elif piece.text or piece.reasoning or piece.tool_calls or shown or piece.stats:
                yield self._heading | {"choices": [self._choice(index, piece)]}
        if not body.stream or body.stream_options.include_usage:
            choices = [self._choice(at, joined(gathered[at])) for at in sorted(gathered)]
            yield self._heading | {"choices": choices, "usage": self._usage()}

    def _choice(self, index: int, piece: Piece) -> Json:
        said, is_wanted = self._said(index, piece), self._body.alternatives is not None
        self._calls[index] += len(piece.tool_calls)
        reason: str | None = piece.stats.finish_reason if piece.stats else None
        return {
            "index": index,
            **said,
            "logprobs": self._logprobs(index, piece.logprobs) if is_wanted else None,
            "finish_reason": "tool_calls" if reason == "stop" and self._calls[index] else reason,
        }

    def _first_pieces(self) -> Iterator[tuple[int, Piece]]:
        raise NotImplementedError

    def _said(self, index: int, piece: Piece) -> Json:
        raise NotImplementedError

    def _logprobs(self, index: int, tokens: Sequence[TokenLogprob]) -> Json:
        raise NotImplementedError

    def _usage(self) -> Json:
        record = self._call.record
        return {
            "prompt_tokens": record.prompt_tokens,
            "completion_tokens": record.generated_tokens,
            "total_tokens": record.prompt_tokens + record.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": record.cached_tokens},
        }


class _ChatAnswer(_Answer):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _OPENING = Piece("")

    def _first_pieces(self) -> Iterator[tuple[int, Piece]]:
        return ((index, self._OPENING) for index in range(self._body.n))

    def _said(self, index: int, piece: Piece) -> Json:
        is_stream = self._body.stream
        message: Json = {"role": "assistant"} if piece is self._OPENING or not is_stream else {}
        message["content"] = piece.text or (None if piece.tool_calls else "")
        if piece.reasoning:  # Clients know it by one name or the other.
            message |= dict.fromkeys(("reasoning_content", "reasoning"), piece.reasoning)
        for place, each in enumerate(piece.tool_calls, self._calls[index]):
            function = {
                "name": each.name,
                "arguments": json.dumps(each.arguments, ensure_ascii=False),
            }
            call = {"id": each.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(
                {"index": place, **call} if is_stream else call
            )
        return {"delta" if is_stream else "message": message}

    def _logprobs(self, index: int, tokens: Sequence[TokenLogprob]) -> Json:
        def entry(each: TokenLogprob) -> Json:
            data = list(self._tokenizer.token_bytes(each.token))
            return {"token": each.text, "logprob": each.logprob, "bytes": data}

        entries = (
            entry(each) | {"top_logprobs": [*map(entry, each.alternatives)]} for each in tokens
        )
        return {"content": list(entries)}


class _CompletionAnswer(_Answer):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, call: Call, body: CompletionBody) -> None:
        super().__init__(call, body)
        self._echoed = body.prompt if body.echo else []
        self._lengths = Counter[int]()  # Of each choice's tokens so far, in characters.

    def _first_pieces(self) -> Iterator[tuple[int, Piece]]:
        tokenizer, count, repeats = self._tokenizer, self._body.alternatives, self._body.n
        prompts = [each.tokens for each in self._openings[: len(self._echoed)]]
        scored = {}
        if count is not None:
            requests = (Scoring(tokens, tokenizer, count) for tokens in prompts)
            scored = dict(self._runner.run(requests, self._call.monitor))
        for at, (given, tokens) in enumerate(zip(self._echoed, prompts, strict=True)):
            text = given if isinstance(given, str) else tokenizer.decode(tokens, skip_special=False)
            # Nothing predicts the first token. JSON writes this as null.
            first = TokenLogprob(tokens[0], tokenizer.spelling(tokens[0]), math.nan)
            piece = Piece(text, (), (first, *scored[at]) if scored else ())
            yield from ((at * repeats + repeat, piece) for repeat in range(repeats))

    def _said(self, index: int, piece: Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, index: int, tokens: Sequence[TokenLogprob]) -> Json:
        offsets = [self._lengths[index]]
        for each in tokens:
            # Every character has exactly one byte that is no continuation byte.
            starts = sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(each.token))
            is_added = math.isnan(each.logprob) and each.token in self._tokenizer.prefix_ids
            offsets.append(offsets[-1] + (0 if is_added else starts))
        self._lengths[index] = offsets.pop()
        return {
            "tokens": [each.text for each in tokens],
            "token_logprobs": [each.logprob for each in tokens],
            "top_logprobs": [
                None
                if math.isnan(each.logprob)
                else {o.text: o.logprob for o in (*each.alternatives, each)}
                for each in tokens
            ],
            "text_offset": offsets,
        }
