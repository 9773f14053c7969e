"""The template, system prompt, example messages and parameters that a manifest adds."""

from dataclasses import replace
from typing import Any

import msgspec

from numadeck import limits
from numadeck.checkpoints.ollama.go_template import GoTemplateError, translate
from numadeck.checkpoints.ollama.manifest import Manifest
from numadeck.checkpoints.text.options import as_list, sampling_defaults, warn_of_unapplied
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor
from numadeck.text.chat_formats import Prefaced
from numadeck.text.messages import Message
from numadeck.text.model_text import ChatFormat, ModelText
from numadeck.text.template import TemplateChat, UnreadableTemplate

_PARAMETERS = {"repeat_penalty": "repetition_penalty", "num_predict": "max_new_tokens"}


class _Example(msgspec.Struct):
    role: str
    content: str = ""


def with_layers(text: ModelText, manifest: Manifest, monitor: Monitor) -> ModelText:
    parameters: dict[str, Any] = {}
    for blob in manifest.layers.get("params", ()):
        parameters |= manifest.blobs.read_object(blob)
    warn_of_unapplied(parameters, f"Ollama's {manifest.name}", monitor)
    stops = (stop for stop in as_list(parameters.get("stop")) if stop and isinstance(stop, str))
    # A negative length or seed stands for none.
    given = {_PARAMETERS.get(key, key): value for key, value in parameters.items()}
    given = {key: value for key, value in given.items() if not (type(value) is int and value < 0)}
    defaults = {**text.sampling_defaults, **sampling_defaults(given, monitor)}
    if type(seed := given.get("seed")) is int:
        defaults["seed"] = seed
    text = replace(text, stop_strings=tuple(stops), sampling_defaults=defaults)
    if text.chat_format is None:
        return text
    chat = _chat_format(text, text.chat_format, manifest, monitor)
    system, examples = _read(manifest, "system"), _examples(manifest)
    return replace(
        text, chat_format=Prefaced(chat, system, examples) if system or examples else chat
    )


def _read(manifest: Manifest, *kinds: str) -> str:
    blobs = [blob for kind in kinds for blob in manifest.layers.get(kind, ())]
    return manifest.blobs.read_text(blobs[-1], limits.TEMPLATE_BYTES) if blobs else ""


def _examples(manifest: Manifest) -> list[Message]:
    try:
        examples = msgspec.json.decode(_read(manifest, "messages") or "[]", type=list[_Example])
    except msgspec.DecodeError as error:
        cause = f"The messages of Ollama's {manifest.name} are unusable: {error}."
        raise CheckpointError(cause, "Pull or create the model again.") from None
    return [msgspec.structs.asdict(example) for example in examples]


def _chat_format(
    text: ModelText, own: ChatFormat, manifest: Manifest, monitor: Monitor
) -> ChatFormat:
    """`own` is that of the GGUF file."""
    has_config = manifest.config and manifest.blobs.has(manifest.config)
    config = manifest.blobs.read_object(manifest.config or "") if has_config else {}
    source = _read(manifest, "prompt", "template")
    try:
        if renderer := config.get("renderer"):
            raise GoTemplateError(f"the renderer {renderer!r:.80}, which is part of Ollama")
        if not source:
            return own
        tokenizer = text.require_tokenizer()
        # Ollama's templates leave BOS to the tokenizer.
        start = tokenizer.decode(tokenizer.prefix_ids, skip_special=False)
        return TemplateChat(translate(source), tokenizer, {"bos_token": start})
    except GoTemplateError as error:
        problem = f"The template of Ollama's {manifest.name} is refused: it uses {error}."
        if isinstance(own, TemplateChat):
            monitor.warn(f"{problem} The one in its GGUF file is used instead.")
            return own
        monitor.warn(f"{problem} The model can only continue raw text.")
        return UnreadableTemplate(problem)
