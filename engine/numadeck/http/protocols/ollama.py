"""Ollama's API, for replies, embeddings and the list of models."""

import hashlib
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any, ClassVar

import numadeck
from numadeck.http.bodies import Body, as_body, as_prompts
from numadeck.http.call import Call
from numadeck.http.dialects import Json
from numadeck.http.protocols.asking import ChatBody, CompletionBody
from numadeck.http.protocols.vectors import MAX_INPUTS, vectors_of
from numadeck.http.switchboard import Switchboard
from numadeck.protocol.preview import Preview
from numadeck.protocol.results import Piece, joined

# Clients decide by this number what they may ask for.
VERSION = {"version": "0.12.0", "numadeck": numadeck.__version__}
# They say how Ollama would load the model, which here the operator has decided.
_LOADING_OPTIONS = frozenset({
    "num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "numa", "low_vram",
    "use_mmap", "use_mlock", "f16_kv",
})  # fmt: skip
_STARTED = datetime.now(UTC).isoformat()


class _ReplyBody(Body, kw_only=True):
    ignored: ClassVar[frozenset[str]] = frozenset({"truncate", "shift"})  # Nothing is ever clipped.
    format: str | Json = ""
    options: Json = {}
    think: bool | str | None = None
    stream: bool = True

    def shared(self) -> Json:
        values = {key: value for key, value in self.options.items() if key not in _LOADING_OPTIONS}
        for name, key in (("num_predict", "max_tokens"), ("seed", "seed")):
            value = values.pop(name, None)
            values[key] = None if isinstance(value, int) and value < 0 else value
        if self.format:
            is_any = self.format == "json"
            values["response_format"] = (
                {"type": "json_object"}
                if is_any
                else {"type": "json_schema", "schema": self.format}
            )
        return values

    def as_chat(self, messages: list[Json], tools: list[Json]) -> ChatBody:
        effort = ("none", "medium")[self.think] if isinstance(self.think, bool) else self.think
        own = {"messages": messages, "tools": tools, "reasoning_effort": effort}
        is_begun = messages[-1].get("role") == "assistant" and not messages[-1].get("tool_calls")
        more = {"separate_reasoning": True, "continue_final_message": is_begun}
        return as_body(self.shared() | own | more, ChatBody)


class OllamaChatBody(_ReplyBody, kw_only=True):
    messages: list[Json] = []
    tools: list[Json] = []


class GenerateBody(_ReplyBody, kw_only=True):
    prompt: str = ""
    system: str = ""
    suffix: str = ""
    raw: bool = False


class EmbedBody(Body, kw_only=True):
    ignored: ClassVar[frozenset[str]] = frozenset({"truncate", "options"})
    input: Any
    dimensions: int | None = None


class ShowBody(Body, kw_only=True):
    ignored: ClassVar[frozenset[str]] = frozenset({"verbose"})
    name: str = ""


def chat(call: Call, body: OllamaChatBody) -> Iterator[Json]:
    def said(piece: Piece) -> Json:
        message: Json = {"role": "assistant", "content": piece.text}
        message |= {"thinking": piece.reasoning} if piece.reasoning else {}
        for each in piece.tool_calls:
            function = {"name": each.name, "arguments": each.arguments}
            message.setdefault("tool_calls", []).append({"id": each.id, "function": function})
        return {"message": message}

    messages = [{"content": "", "name": each.get("tool_name")} | each for each in body.messages]
    return _reply(call, body.as_chat(messages, body.tools) if messages else None, body.stream, said)


def generate(call: Call, body: GenerateBody) -> Iterator[Json]:
    def said(piece: Piece) -> Json:
        return {"response": piece.text} | ({"thinking": piece.reasoning} if piece.reasoning else {})

    asked: ChatBody | CompletionBody | None = None
    if body.suffix or (body.raw and body.prompt):
        values = body.shared()
        asked = as_body(values | {"prompt": body.prompt, "suffix": body.suffix}, CompletionBody)
        asked.max_tokens = values["max_tokens"]
    elif body.prompt:
        turns = {"system": body.system, "user": body.prompt}
        asked = body.as_chat(
            [{"role": role, "content": text} for role, text in turns.items() if text], []
        )
    return _reply(call, asked, body.stream, said)


def _reply(
    call: Call,
    asked: ChatBody | CompletionBody | None,
    streams: bool,
    said: Callable[[Piece], Json],
) -> Iterator[Json]:
    """Asking nothing only loads the model."""
    started, runner = time.perf_counter_ns(), call.runner
    load_ns = time.perf_counter_ns() - started

    def written(piece: Piece) -> Json:
        part = {"model": runner.name, "created_at": datetime.now(UTC).isoformat(), **said(piece)}
        if (stats := piece.stats) is None:
            return part | {"done": False}
        decoding_s = stats.generated_tokens / stats.decode_tps if stats.decode_tps else 0
        return part | {
            "done": True,
            "done_reason": stats.finish_reason,
            "total_duration": time.perf_counter_ns() - started,
            "load_duration": load_ns,
            "prompt_eval_count": stats.prompt_tokens,
            "prompt_eval_duration": round(stats.first_token_s * 1e9),
            "eval_count": stats.generated_tokens,
            "eval_duration": round(decoding_s * 1e9),
        }

    def objects(pieces: Iterator[Piece]) -> Iterator[Json]:
        for piece in pieces if streams else [joined(list(pieces))]:
            if piece.text or piece.reasoning or piece.tool_calls or piece.stats:
                yield written(piece)

    if asked is None:
        return iter([written(Piece("")) | {"done": True, "done_reason": "load"}])
    numbered = call.pieces(asked.open(call), asked.sampling(runner.facts.sampling))
    return objects(piece for _, piece in numbered)


def embed(call: Call, body: EmbedBody) -> list[Json]:
    started, prompts = time.perf_counter_ns(), as_prompts(body.input, "input", MAX_INPUTS)
    vectors = vectors_of(call, prompts, body.dimensions).tolist()
    counts = {
        "prompt_eval_count": call.record.prompt_tokens,
        "total_duration": time.perf_counter_ns() - started,
    }
    return [{"model": call.runner.name, "embeddings": vectors, **counts}]


def show(call: Call, body: ShowBody) -> list[Json]:
    preview = call.switchboard.preview(body.model or body.name, call.monitor)
    summary, family = preview.summary, _family(preview)
    abilities = ["completion", "tools"] if summary.task == "generate" else ["embedding"]
    if (runner := call.switchboard.models.find(preview.name)) and runner.facts.reasoning_efforts:
        abilities.append("thinking")
    facts = {
        "general.architecture": family,
        "general.basename": preview.name,
        "general.parameter_count": summary.parameters,
        f"{family}.context_length": preview.review.plan.cache.context,
        f"{family}.embedding_length": summary.hidden_size,
        f"{family}.block_count": summary.layers,
    }
    empty = dict.fromkeys(("license", "modelfile", "parameters", "template"), "")
    about = {"details": _details(preview), "model_info": facts, "capabilities": abilities}
    return [{**empty, **about, "modified_at": _STARTED}]


def tags(switchboard: Switchboard) -> Json:
    loaded = {each["name"]: each for each in running(switchboard)["models"]}
    models = []
    for name, offer in switchboard.offers().items():
        details = {"family": offer.architecture, "families": [offer.architecture]}
        own = loaded.get(name, {"size": offer.size_bytes, "details": details})
        models.append(_entry(name) | {key: own[key] for key in ("size", "details")})
    return {"models": models}


def running(switchboard: Switchboard) -> Json:
    models = []
    for runner in switchboard.models.runners:
        review = runner.preview.review
        size = review.fit.model_bytes
        on_gpus = sum(pool.needed_bytes for pool in review.fit.pools if pool.device)
        sizes = {"size": size, "size_vram": min(size, on_gpus)}
        about = {"details": _details(runner.preview), "context_length": runner.context}
        models.append(_entry(runner.name) | sizes | about)
    return {"models": models}


def _entry(name: str) -> Json:
    """The digest is that of the name: clients use it only to tell models apart."""
    digest = hashlib.sha256(name.encode()).hexdigest()
    return {"name": name, "model": name, "digest": digest, "modified_at": _STARTED}


def _family(preview: Preview) -> str:
    return "".join(filter(str.isalnum, preview.summary.family.lower()))


def _details(preview: Preview) -> Json:
    count = preview.summary.parameters
    return {
        "family": _family(preview),
        "families": [_family(preview)],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
        "quantization_level": preview.review.choices["quant"].value.upper(),
    }
