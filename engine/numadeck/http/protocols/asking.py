"""OpenAI's requests for replies. The other protocols are translated into these."""

from typing import Annotated, Any, cast

import msgspec

from numadeck.errors import PromptError
from numadeck.http.bodies import Body, Count, as_prompts, text_of
from numadeck.http.call import Call
from numadeck.http.dialects import Json
from numadeck.http.failures import invalid, unsupported
from numadeck.runtime.opening import Opening
from numadeck.settings.chat import ChatOptions, parse_chat_options, read_shape
from numadeck.settings.sampling import MAX_LOGPROBS, Sampling, SamplingKeywords, parse_sampling
from numadeck.text.messages import REASONING_KEYS, refuse_media

MAX_CHOICES = 128
MAX_STOPS = 64

_ROLES = {"developer": "system", **{role: role for role in ("system", "user", "assistant", "tool")}}
_READ_IN_MESSAGES = ("name", "tool_call_id", *REASONING_KEYS)

Alternatives = Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ReplyBody(Body, kw_only=True):
    max_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: str | Annotated[list[str], msgspec.Meta(max_length=MAX_STOPS)] | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHOICES)] = 1
    response_format: Json | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)

    def sampling(self, defaults: Sampling | None = None) -> Sampling:
        names = (name for name in Sampling.__struct_fields__ if name != "logprobs")
        given = {name: getattr(self, name) for name in names}
        given |= {"stop": self.stop or None, "logprobs": self.alternatives}
        return parse_sampling(cast(SamplingKeywords, given), defaults)

    @property
    def alternatives(self) -> int | None:
        """How many go with each token's log-probability. None asks for no log-probabilities."""
        raise NotImplementedError


class ChatBody(ReplyBody, kw_only=True):
    messages: Annotated[list[Json], msgspec.Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    separate_reasoning: bool = False

    def __post_init__(self) -> None:
        self.messages = [_message(each, f"messages[{at}]") for at, each in enumerate(self.messages)]
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs logprobs to be true.", "top_logprobs")
        if self.add_generation_prompt is False and not self.continue_final_message:
            raise unsupported("add_generation_prompt")
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        self.sampling()
        self.options()

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def options(self) -> ChatOptions:
        return parse_chat_options(
            {name: getattr(self, name) for name in ChatOptions.__struct_fields__}
        )

    def open(self, call: Call) -> list[Opening]:
        return [call.open_chat(self.messages, self.options())]


class CompletionBody(ReplyBody, kw_only=True):
    prompt: Any
    max_tokens: Count | None = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    suffix: str = ""

    def __post_init__(self) -> None:
        self.prompt = as_prompts(self.prompt, "prompt", MAX_CHOICES // self.n)
        if self.echo and self.suffix:
            raise invalid("echo and suffix cannot be used together.", "echo")
        self.sampling()
        read_shape(self.response_format)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def open(self, call: Call) -> list[Opening]:
        shape = read_shape(self.response_format)
        return [call.runner.open_text(prompt, shape, self.suffix) for prompt in self.prompt]


def _message(given: Json, place: str) -> Json:
    """Whatever else clients leave in a message is their own bookkeeping."""
    try:
        refuse_media(given, "This message")
    except PromptError as error:
        raise invalid(str(error), f"{place}.content") from None
    if given.get("function_call"):
        raise unsupported(f"{place}.function_call")
    role, content, calls = given.get("role"), given.get("content"), given.get("tool_calls")
    if not isinstance(role, str) or role not in _ROLES:
        raise invalid(f"The role must be one of {', '.join(_ROLES)}.", f"{place}.role")
    text = "" if content is None and role == "assistant" else text_of(content, f"{place}.content")
    read = {key: given[key] for key in _READ_IN_MESSAGES if isinstance(given.get(key), str)}
    return {
        "role": _ROLES[role],
        "content": text,
        **read,
        **({"tool_calls": calls} if calls else {}),
    }
