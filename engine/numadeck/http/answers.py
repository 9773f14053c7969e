"""The model's work for each route, as the JSON objects that go back.

Each route checks its inputs when it is called, and uses the model only once it is iterated.
"""

import base64
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from msgspec.structs import replace

from numadeck.http.bodies import ChatBody, CompletionBody, EmbeddingBody, ReplyBody
from numadeck.http.failures import invalid
from numadeck.loading.embedding import EmbeddingInput
from numadeck.monitor import Monitor
from numadeck.protocol.results import Piece, ReplyStats, TokenLogprob
from numadeck.protocol.server_report import ServedRequest
from numadeck.runtime import tasks
from numadeck.runtime.opening import Opening
from numadeck.runtime.runner import Runner
from numadeck.settings.sampling import Sampling

Json = dict[str, Any]


def chat(runner: Runner, body: ChatBody, record: ServedRequest, monitor: Monitor) -> Iterator[Json]:
    opening = runner.open_chat(body.messages, monitor)
    return _ChatAnswer(runner, body, record).objects([opening], monitor)


def complete(
    runner: Runner, body: CompletionBody, record: ServedRequest, monitor: Monitor
) -> Iterator[Json]:
    openings = [runner.open_text(prompt) for prompt in body.prompt]
    return _CompletionAnswer(runner, body, record).objects(openings, monitor)


def embed(
    runner: Runner, body: EmbeddingBody, record: ServedRequest, monitor: Monitor
) -> Iterator[Json]:
    width = runner.embedder.width
    if body.dimensions not in (None, width):
        raise invalid(f"This model's vectors have {width} dimensions, no other.", "dimensions")
    return _vectors(
        runner, tasks.embedding_inputs(runner, body.input, monitor), body, record, monitor
    )


def _vectors(
    runner: Runner,
    inputs: Sequence[EmbeddingInput],
    body: EmbeddingBody,
    record: ServedRequest,
    monitor: Monitor,
) -> Iterator[Json]:
    vectors = tasks.embed_inputs(runner, inputs, monitor).astype("<f4", copy=False)
    record.prompt_tokens = sum(len(each.tokens) for each in inputs)
    is_packed = body.encoding_format == "base64"
    values = (base64.b64encode(row.data).decode() if is_packed else row.tolist() for row in vectors)
    yield {
        "object": "list",
        "model": runner.preview.name,
        "data": [
            {"object": "embedding", "index": index, "embedding": value}
            for index, value in enumerate(values)
        ],
        "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), record.prompt_tokens),
    }


class _Answer:
    """`n` choices for each prompt: a stream of chunks, or one object at the end."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, runner: Runner, body: ReplyBody, record: ServedRequest) -> None:
        self._runner = runner
        self._body = body
        self._record = record
        self._heading = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_kind if body.stream else self.whole_kind,
            "created": int(time.time()),
            "model": runner.preview.name,
        }

    def objects(self, openings: Sequence[Opening], monitor: Monitor) -> Iterator[Json]:
        return self._objects(openings, self._body.sampling(self._runner.facts.sampling), monitor)

    def _objects(
        self, openings: Sequence[Opening], sampling: Sampling, monitor: Monitor
    ) -> Iterator[Json]:
        """All choices run together, so a stream's chunks interleave, told apart by `index`."""
        body, runner = self._body, self._runner
        replies = (
            runner.decoding(opening, _reseeded(sampling, repeat))
            for opening in openings
            for repeat in range(body.n)
        )
        gathered: defaultdict[int, list[Piece]] = defaultdict(list)
        if body.stream:
            for choice in self._first_chunks(len(openings) * body.n):
                yield self._heading | {"choices": [choice]}
        with closing(runner.run(replies, monitor)) as pieces:
            for index, piece in pieces:
                self._record.generated_tokens += len(piece.tokens)
                if piece.stats and index % body.n == 0:
                    self._note(piece.stats)
                if not body.stream:
                    gathered[index].append(piece)
                elif piece.text or piece.logprobs or piece.stats:
                    yield self._heading | {"choices": [self._choice(index, piece)]}
        if not body.stream or body.stream_options.include_usage:
            choices = [self._choice(at, _joined(gathered[at])) for at in sorted(gathered)]
            yield self._heading | {"choices": choices, "usage": self._usage()}

    def _first_chunks(self, choices: int) -> Iterator[Json]:
        return iter(())

    def _choice(self, index: int, piece: Piece) -> Json:
        # The token that ends a reply is no part of its text.
        shown = [each for each in piece.logprobs if each.token not in self._runner.text.stop_ids]
        is_wanted = self._body.alternatives is not None
        return {
            "index": index,
            **self._text(piece.text),
            "logprobs": self._logprobs(index, shown) if is_wanted else None,
            "finish_reason": piece.stats.finish_reason if piece.stats else None,
        }

    def _text(self, text: str) -> Json:
        raise NotImplementedError

    def _logprobs(self, index: int, tokens: Sequence[TokenLogprob]) -> Json:
        raise NotImplementedError

    def _note(self, stats: ReplyStats) -> None:
        self._record.prompt_tokens += stats.prompt_tokens
        self._record.cached_tokens += stats.cached_tokens
        self._record.first_token_s = stats.first_token_s
        self._record.decode_tps = stats.decode_tps

    def _usage(self) -> Json:
        record = self._record
        return {
            "prompt_tokens": record.prompt_tokens,
            "completion_tokens": record.generated_tokens,
            "total_tokens": record.prompt_tokens + record.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": record.cached_tokens},
        }


class _ChatAnswer(_Answer):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _first_chunks(self, choices: int) -> Iterator[Json]:
        for index in range(choices):
            yield self._choice(index, Piece("")) | {"delta": {"role": "assistant", "content": ""}}

    def _text(self, text: str) -> Json:
        if self._body.stream:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text}}

    def _logprobs(self, index: int, tokens: Sequence[TokenLogprob]) -> Json:
        tokenizer = self._runner.text.require_tokenizer()

        def entry(each: TokenLogprob) -> Json:
            data = list(tokenizer.token_bytes(each.token))
            return {"token": each.text, "logprob": each.logprob, "bytes": data}

        entries = (
            entry(each) | {"top_logprobs": [*map(entry, each.alternatives)]} for each in tokens
        )
        return {"content": list(entries)}


class _CompletionAnswer(_Answer):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, runner: Runner, body: ReplyBody, record: ServedRequest) -> None:
        super().__init__(runner, body, record)
        self._lengths = Counter[int]()  # Of each choice's tokens so far, in characters.

    def _text(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, tokens: Sequence[TokenLogprob]) -> Json:
        offsets = [self._lengths[index]]
        tokenizer = self._runner.text.require_tokenizer()
        for each in tokens:
            # Every character has exactly one byte that is no continuation byte.
            starts = sum(byte & 0xC0 != 0x80 for byte in tokenizer.token_bytes(each.token))
            offsets.append(offsets[-1] + starts)
        self._lengths[index] = offsets.pop()
        return {
            "tokens": [each.text for each in tokens],
            "token_logprobs": [each.logprob for each in tokens],
            "top_logprobs": [
                {other.text: other.logprob for other in (*each.alternatives, each)}
                for each in tokens
            ],
            "text_offset": offsets,
        }


def _reseeded(sampling: Sampling, repeat: int) -> Sampling:
    """With one seed, all the choices for a prompt would be the same."""
    if sampling.seed is None:
        return sampling
    return replace(sampling, seed=(sampling.seed + repeat) % (1 << 64))


def _joined(pieces: Sequence[Piece]) -> Piece:
    logprobs = tuple(each for piece in pieces for each in piece.logprobs)
    return Piece("".join(piece.text for piece in pieces), (), logprobs, pieces[-1].stats)
