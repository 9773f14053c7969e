"""Gathering a folder's tokenizer, chat format and generation options."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from numadeck import limits
from numadeck.checkpoints.files import ModelFiles
from numadeck.checkpoints.text.file_names import fetch_text_files, vocabulary_files
from numadeck.checkpoints.text.options import (
    as_list,
    sampling_defaults,
    stated_eos_ids,
    suppressed_ids,
    token_ids,
    turn_end_ids,
    warn_of_unapplied,
)
from numadeck.checkpoints.text.tokenizer_files import TokenizerSource, build_tokenizer
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor
from numadeck.text import chat_formats
from numadeck.text.model_text import ChatFormat, ModelText
from numadeck.text.piece_tokenizers import PieceTokenizer, SentencePieceTokenizer
from numadeck.text.replies.declaration import Declaration, read_declaration
from numadeck.text.template import TemplateChat, UnreadableTemplate
from numadeck.text.tokenizer import Tokenizer


def load_text(files: ModelFiles, config: Mapping[str, Any], monitor: Monitor) -> ModelText:
    try:
        fetch_text_files(files, monitor)
    except CheckpointError as error:
        monitor.warn(f"{error.cause} Using the tokenizer files that are cached.")

    def optional(name: str) -> dict[str, Any]:
        try:
            return files.read_object(name) if files.is_local(name) else {}
        except CheckpointError as error:
            monitor.warn(f"{error.cause} It is ignored.")
            return {}

    generation = optional("generation_config.json")
    stop_ids = stated_eos_ids(config, monitor) | stated_eos_ids(generation, monitor)
    stop_strings = tuple(
        text for text in as_list(generation.get("stop_strings")) if text and isinstance(text, str)
    )
    # As in transformers, the config's own options count only without a generation config.
    stated = generation or config
    warn_of_unapplied(stated, files.name, monitor)
    text = ModelText(
        stop_ids=stop_ids,
        stop_strings=stop_strings,
        sampling_defaults=sampling_defaults(stated, monitor),
        suppressed_ids=suppressed_ids(stated),
    )
    problem = f"{files.name} has no tokenizer."
    if vocabulary := vocabulary_files(files):
        options = {
            **optional("special_tokens_map.json"),
            **optional("chat_template.json"),
            **{k: v for k, v in optional("tokenizer_config.json").items() if v is not None},
        }
        family = _family(config, options)
        source = TokenizerSource(files, vocabulary, family, options, optional("added_tokens.json"))
        try:
            tokenizer = _local_tokenizer(source)
        except CheckpointError as error:
            problem = error.cause
            monitor.warn(f"{error} Until then the model cannot take text.")
        else:
            chat, turn_ends = _chat_format(source, tokenizer, generation, monitor)
            stop_ids |= turn_ends | _eos_ids(source, tokenizer)
            text = replace(text, response_template=_response_template(source, monitor))
            return replace(text, tokenizer=tokenizer, chat_format=chat, stop_ids=stop_ids)
    return replace(text, tokenizer_problem=problem)


def _response_template(source: TokenizerSource, monitor: Monitor) -> Declaration | None:
    if (stated := source.options.get("response_template")) is None:
        return None
    try:
        return read_declaration(stated)
    except ValueError as error:
        label = source.files.label("tokenizer_config.json")
        monitor.warn(
            f"The response_template in {label} is refused: {error!s:.200}. Replies are divided by "
            "the marks that the chat template shows."
        )
        return None


def _local_tokenizer(source: TokenizerSource) -> Tokenizer:
    for name in source.vocabulary:
        if not source.files.is_local(name):
            raise CheckpointError(
                f"{source.files.label(name)} is not downloaded.", "Load the model again online."
            )
    return build_tokenizer(source)


def _family(config: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    names = f"{config.get('model_type')} {config.get('architectures')}".lower()
    names += str(options.get("tokenizer_class")).lower()
    known = {"chatglm": "chatglm", "baichuan": "baichuan", "qwen2": "qwen2", "qwen3": "qwen2"}
    return next((family for mark, family in known.items() if mark in names), "")


def _eos_ids(source: TokenizerSource, tokenizer: Tokenizer) -> frozenset[int]:
    if isinstance(tokenizer, SentencePieceTokenizer) and "eos_token" not in source.named_tokens():
        return token_ids([tokenizer.eos_id])
    spelling = source.named_tokens().get("eos_token", "<|endoftext|>")
    return token_ids([tokenizer.token_id(spelling)])


def _chat_format(
    source: TokenizerSource, tokenizer: Tokenizer, generation: Mapping[str, Any], monitor: Monitor
) -> tuple[ChatFormat, frozenset[int]]:
    """The format, and the tokens that end a turn in it."""

    def ids(*spellings: str) -> frozenset[int]:
        return token_ids(map(tokenizer.token_id, spellings))

    # ChatGLM3 ships a template too, but its "sop" cannot be told from text.
    if isinstance(tokenizer, PieceTokenizer) and source.family == "chatglm":
        if turn_ends := ids("<|user|>", "<|observation|>"):
            return chat_formats.GlmRoles(tokenizer), turn_ends
        return chat_formats.GlmRounds(tokenizer), turn_ends
    try:
        template = _template_source(source)
    except CheckpointError as error:
        monitor.warn(f"{error.cause} The model can only continue raw text.")
        return UnreadableTemplate(error.cause), frozenset()
    if template:
        named = source.named_tokens()
        if isinstance(tokenizer, SentencePieceTokenizer):
            own = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
            named = {key: tokenizer.decode([own[key]], skip_special=False) for key in own} | named
        return TemplateChat(template, tokenizer, named), turn_end_ids(tokenizer, template)
    if isinstance(tokenizer, PieceTokenizer) and "qwen.tiktoken" in source.vocabulary:
        return chat_formats.QwenChat(tokenizer), ids("<|im_start|>", "<|im_end|>")
    if source.family == "baichuan":
        user, assistant = generation.get("user_token_id"), generation.get("assistant_token_id")
        if isinstance(user, int) and isinstance(assistant, int):
            return chat_formats.BaichuanChat(tokenizer, user, assistant), frozenset()
    return chat_formats.Transcript(tokenizer), frozenset()


def _template_source(source: TokenizerSource) -> str:
    if source.files.is_local("chat_template.jinja"):
        return source.files.read_text("chat_template.jinja", limits.TEMPLATE_BYTES)
    template = source.options.get("chat_template") or ""
    if isinstance(template, list):
        entries = [entry for entry in template if isinstance(entry, dict)]
        template = {str(entry.get("name")): entry.get("template") for entry in entries}
    if isinstance(template, dict):
        template = template.get("default")
    label = f"The chat template in {source.files.label('tokenizer_config.json')}"
    if not isinstance(template, str):
        raise CheckpointError(f"{label} is neither text nor a list with a default entry.")
    limits.check_limit(label, len(template), limits.TEMPLATE_BYTES, "characters")
    return template
