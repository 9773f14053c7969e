"""Embeddings and reranking."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from numadeck.arrays import Floats
from numadeck.http.bodies import Body, as_prompts
from numadeck.http.call import Call
from numadeck.http.dialects import Json
from numadeck.http.failures import invalid
from numadeck.runtime import tasks
from numadeck.runtime.runner import Prompt

MAX_INPUTS = 2048


class EmbeddingBody(Body, kw_only=True):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    def __post_init__(self) -> None:
        self.input = as_prompts(self.input, "input", MAX_INPUTS)


class RerankBody(Body, kw_only=True):
    query: str
    documents: Annotated[list[str | Json], msgspec.Meta(min_length=1, max_length=MAX_INPUTS)]
    top_n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    return_documents: bool = False


def vectors_of(call: Call, prompts: Sequence[Prompt], dimensions: int | None) -> Floats:
    inputs = tasks.embedding_inputs(call.runner, prompts, call.monitor)
    call.record.prompt_tokens = sum(len(each.tokens) for each in inputs)
    return tasks.embed_inputs(call.runner, inputs, call.monitor, dimensions)


def embed(call: Call, body: EmbeddingBody) -> list[Json]:
    vectors = vectors_of(call, body.input, body.dimensions).astype("<f4", copy=False)
    is_packed = body.encoding_format == "base64"
    values = (base64.b64encode(row.data).decode() if is_packed else row.tolist() for row in vectors)
    data = [
        {"object": "embedding", "index": at, "embedding": each} for at, each in enumerate(values)
    ]
    return [{"object": "list", "model": call.runner.name, "data": data, "usage": _usage(call)}]


def rerank(call: Call, body: RerankBody) -> list[Json]:
    texts = [each if isinstance(each, str) else each.get("text") for each in body.documents]
    documents = [text for text in texts if isinstance(text, str)]
    if len(documents) < len(texts):
        raise invalid('A document must be text, or an object with "text".', "documents")
    scores = tasks.rerank(call.runner, body.query, documents, call.monitor).tolist()
    pair = call.runner.text.require_tokenizer().encode_pair
    call.record.prompt_tokens = sum(len(pair(body.query, each)[0]) for each in documents)
    results = [
        {"index": at, "relevance_score": scores[at]}
        | ({"document": {"text": documents[at]}} if body.return_documents else {})
        for at in sorted(range(len(scores)), key=lambda at: -scores[at])[: body.top_n]
    ]
    return [
        {"object": "list", "model": call.runner.name, "results": results, "usage": _usage(call)}
    ]


def _usage(call: Call) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), call.record.prompt_tokens)
