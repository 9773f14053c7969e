"""What the chat sends to a model, and what it says about a reply."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from numadeck.protocol.events import Loaded
from numadeck.records.conversation import Attachment, Conversation, Reply, Turn, as_read
from numadeck.settings.sampling import SAMPLING_OPTIONS, Sampling
from numadeck_gui.formatting import duration, formats_label, joined, rate, short_name

Messages = tuple[dict[str, str], ...]


class Draft(NamedTuple):
    """A message that has not been sent."""

    text: str = ""
    attachments: tuple[Attachment, ...] = ()
    replaces: Turn | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.text.strip() or self.attachments)


def turns_before(conversation: Conversation, draft: Draft) -> list[Turn]:
    path = conversation.path()
    parents = [turn.parent for turn in path]
    if draft.replaces and draft.replaces.parent in parents:
        return path[: parents.index(draft.replaces.parent)]
    return path


def read_turns(conversation: Conversation, before: Sequence[Turn]) -> list[Turn]:
    """Those that the model reads. A prompt that got no answer is not among them."""
    return [turn for turn in before[conversation.left_out :] if turn.reply.text]


def as_messages(conversation: Conversation, draft: Draft) -> Messages:
    system = conversation.system_prompt
    messages = [{"role": "system", "content": system}] if system.strip() else []
    for turn in read_turns(conversation, turns_before(conversation, draft)):
        messages.append({"role": "user", "content": as_read(turn.prompt, turn.attachments)})
        messages.append({"role": "assistant", "content": turn.reply.text})
    return (*messages, {"role": "user", "content": as_read(draft.text, draft.attachments)})


def model_title(model: Loaded) -> str:
    return joined(*name_and_formats(model))


def name_and_formats(model: Loaded) -> tuple[str, str]:
    settings, quant = model.preview.settings, model.preview.review.choices["quant"].value
    return short_name(settings.model), formats_label(quant, settings)


def blank_reply(model: Loaded, sampling: Sampling, system_prompt: str, effort: str | None) -> Reply:
    setup = model.preview.setup | ({"reasoning": effort} if effort else {})
    return Reply(*name_and_formats(model), setup, sampling, system_prompt)


def describe_reply(reply: Reply) -> str:
    ending = {
        "unfinished": "Interrupted",
        "stopped": "Stopped",
        "failed": f"Ended early: {reply.failure}",
        "length": "Reached the length limit",
    }.get(reply.ending)
    figures = []
    if stats := reply.stats:
        cached = f" ({stats.cached_tokens:,} cached)" if stats.cached_tokens else ""
        figures = [
            rate(stats.decode_tps),
            f"{stats.generated_tokens:,} tokens",
            f"first after {duration(stats.first_token_s)}",
            f"prompt {stats.prompt_tokens:,}{cached}",
        ]
        if stats.drafted_tokens:
            figures.append(f"{stats.accepted_tokens:,} of {stats.drafted_tokens:,} drafts accepted")
    return joined(ending, *figures[:1], reply.model, reply.formats, *figures[1:])


def describe_sampling(sampling: Sampling) -> str:
    """The temperature, and whatever else is switched on."""
    off = Sampling()
    return joined(
        *(
            f"{SAMPLING_OPTIONS[name].title.lower()} {_brief(value)}"
            for name, value in msgspec.structs.asdict(sampling).items()
            if name == "temperature" or value != getattr(off, name)
        )
    )


def describe_settings(reply: Reply) -> str:
    setup = joined(*(f"{name.replace('_', ' ')} {value}" for name, value in reply.setup.items()))
    system = f"System prompt: {reply.system_prompt[:600]}" if reply.system_prompt.strip() else ""
    lines = describe_reply(reply), setup, describe_sampling(reply.sampling), system
    return "\n".join(filter(None, lines))


def _brief(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(repr, value))
    return f"{value:.10g}" if isinstance(value, float) else str(value)
