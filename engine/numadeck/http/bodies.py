"""What a request may hold. Whatever would be ignored to the answer's cost is refused."""

from typing import Annotated, Any, Literal, TypeVar, cast

import msgspec

from numadeck.errors import PromptError, SettingsError
from numadeck.http.failures import ApiError, invalid
from numadeck.runtime.runner import Prompt
from numadeck.settings.sampling import MAX_LOGPROBS, Sampling, SamplingKeywords, parse_sampling
from numadeck.text.messages import refuse_media

BODY_BYTES = 8 << 20
MAX_CHOICES = 128
MAX_INPUTS = 2048
MAX_STOPS = 64

# These never change an answer: notes for billing, routing and caches, of OpenAI and of others.
_IGNORED = frozenset({
    "user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls",
    "prediction", "request_id", "session_id", "priority", "keep_alive", "id_slot", "provider",
    "usage", "cache_prompt", "cache_salt", "cache_control", "timings_per_token", "return_progress",
})  # fmt: skip
_CACHE_NOTES = "prompt_cache_"
_IGNORED_IN_MESSAGES = frozenset({"id", "cache_control", "annotations", "metadata", "timestamp"})
_ALIASES = {"repeat_penalty": "repetition_penalty"}
# Not implemented, but clients send them anyway, with these values that mean "off".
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
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}

Count = Annotated[int, msgspec.Meta(ge=0)]
Alternatives = Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)]


class Body(msgspec.Struct, kw_only=True):
    model: str = ""  # Any name reaches the one loaded model.


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ReplyBody(Body, kw_only=True):
    max_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], msgspec.Meta(max_length=MAX_STOPS)] | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)

    def sampling(self, defaults: Sampling | None = None) -> Sampling:
        names = (name for name in Sampling.__struct_fields__ if name != "logprobs")
        given = {name: getattr(self, name) for name in names}
        given |= {"stop": self.stop or None, "logprobs": self.alternatives}
        try:
            return parse_sampling(cast(SamplingKeywords, given), defaults)
        except SettingsError as error:
            raise invalid(str(error), error.cause.partition(" ")[0]) from None

    @property
    def alternatives(self) -> int | None:
        """How many go with each token's log-probability. None asks for no log-probabilities."""
        raise NotImplementedError


class ChatBody(ReplyBody, kw_only=True):
    messages: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def __post_init__(self) -> None:
        self.messages = [_message(each, f"messages[{at}]") for at, each in enumerate(self.messages)]
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        self.sampling()

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class CompletionBody(ReplyBody, kw_only=True):
    prompt: Any
    max_tokens: Count | None = 16
    logprobs: Alternatives | None = None

    def __post_init__(self) -> None:
        self.prompt = _prompts(self.prompt, "prompt", MAX_CHOICES // self.n)
        self.sampling()

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class EmbeddingBody(Body, kw_only=True):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    def __post_init__(self) -> None:
        self.input = _prompts(self.input, "input", MAX_INPUTS)


AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(data: bytes, kind: type[AnyBody]) -> AnyBody:
    try:
        values = msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(400, "invalid_json", f"The body is not a JSON object: {error}.") from None
    values = {
        _ALIASES.get(name, name): value for name, value in values.items() if value is not None
    }
    for name, value in values.items():
        is_known = (
            name in kind.__struct_fields__ or name in _IGNORED or name.startswith(_CACHE_NOTES)
        )
        if not is_known and value not in _OFF.get(name, ()):
            raise _unsupported(name[:80])
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        # Its message ends with the field, as in "... - at `$.n`" or "... field `prompt`".
        field = str(error).rpartition(" ")[2].strip("`$.")
        raise invalid(f"{error}.", field) from None


def _unsupported(param: str) -> ApiError:
    message = f"numadeck does not support {param}, which could change the answer. Leave it out."
    return ApiError(400, "unsupported_parameter", message, param)


def _message(given: dict[str, Any], place: str) -> dict[str, Any]:
    try:
        refuse_media(given, "This message")
    except PromptError as error:
        raise invalid(str(error), f"{place}.content") from None
    # A reply that a client sends back carries empty fields such as "tool_calls".
    for key, value in given.items():
        is_note = key in _IGNORED_IN_MESSAGES or key.startswith(_CACHE_NOTES)
        if key not in ("role", "content", "name") and value and not is_note:
            raise _unsupported(f"{place}.{key:.80}")
    role, content = given.get("role"), given.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise invalid(f"The role must be one of {', '.join(_ROLES)}.", f"{place}.role")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise invalid("The content must be text, or parts of the type text.", f"{place}.content")
    name = {"name": given["name"]} if isinstance(given.get("name"), str) else {}
    return {"role": _ROLES[role], "content": content, **name}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def _is_prompt(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(type(token) is int and 0 <= token < 1 << 31 for token in value)
    return isinstance(value, str)


def _prompts(value: Any, param: str, most: int) -> list[Prompt]:
    if _is_prompt(value):
        return [value]
    if not isinstance(value, list) or not value or not all(map(_is_prompt, value)):
        raise invalid(f"{param} must be text, token ids, or a list of either.", param)
    if len(value) > most:
        raise invalid(f"{param} has {len(value):,} entries; the limit is {most:,}.", param)
    return value
