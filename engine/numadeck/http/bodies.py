"""What all bodies share. Whatever would be ignored to the answer's cost is refused."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from numadeck.errors import NumadeckError
from numadeck.http.failures import ApiError, as_api_error, invalid, unsupported
from numadeck.runtime.runner import Prompt

BODY_BYTES = 8 << 20

# These never change an answer: notes for billing, routing and caches, of OpenAI and of others.
_IGNORED = frozenset({
    "user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls",
    "prediction", "request_id", "session_id", "priority", "keep_alive", "id_slot", "provider",
    "usage", "cache_prompt", "cache_salt", "cache_control", "timings_per_token", "return_progress",
    "stream_options", "client_metadata", "inference_geo",
})  # fmt: skip
_CACHE_NOTES = "prompt_cache_"
_ALIASES = {"repeat_penalty": "repetition_penalty"}
# Not implemented, or not on every route, but clients send them with these values that mean "off".
_OFF: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "verbosity": ("medium",),
    "typical_p": (1,),
    "mirostat": (0,),
    "min_tokens": (0,),
    "ignore_eos": (False,),
    "stop_token_ids": ([],),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "background": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "images": ([],),
    "template": ("",),
    "context": ([],),
}

Count = Annotated[int, msgspec.Meta(ge=0)]


class Body(msgspec.Struct, kw_only=True):
    ignored: ClassVar[frozenset[str]] = frozenset()
    model: str = ""

    @property
    def streams(self) -> bool:
        return bool(getattr(self, "stream", False))


AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(data: bytes, kind: type[AnyBody]) -> AnyBody:
    try:
        values = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, "invalid_json", f"The body is not a JSON object: {error}.") from None
    return as_body(values, kind)


def as_body(given: Mapping[str, Any], kind: type[AnyBody]) -> AnyBody:
    values = {_ALIASES.get(name, name): value for name, value in given.items() if value is not None}
    known = {*kind.__struct_fields__, *kind.ignored, *_IGNORED}
    for name, value in values.items():
        if not (name in known or name.startswith(_CACHE_NOTES) or value in _OFF.get(name, ())):
            raise unsupported(name[:80])
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        # Its message ends with the field, as in "... - at `$.n`" or "... field `prompt`".
        field = str(error).rpartition(" ")[2].strip("`$.")
        raise invalid(f"{error}.", field) from None
    except NumadeckError as error:
        raise as_api_error(error) from None


def _is_prompt(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(type(token) is int and 0 <= token < 1 << 31 for token in value)
    return isinstance(value, str)


def as_prompts(value: Any, param: str, most: int) -> list[Prompt]:
    if _is_prompt(value):
        return [value]
    if not isinstance(value, list) or not value or not all(map(_is_prompt, value)):
        raise invalid(f"{param} must be text, token ids, or a list of either.", param)
    if len(value) > most:
        raise invalid(f"{param} has {len(value):,} entries; the limit is {most:,}.", param)
    return value


def text_of(content: object, place: str, kinds: tuple[str, ...] = ("text",)) -> str:
    """Text, or parts that all hold some."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise invalid("The content must be text, or parts of the type text.", place)
    for part in content:
        if part.get("type") not in kinds or not isinstance(part.get("text"), str):
            message = f"numadeck reads only text, not a part of the type {part.get('type')!r:.80}."
            raise invalid(f"{message} Leave it out, or describe it in words.", place)
    return "\n".join(part["text"] for part in content)
