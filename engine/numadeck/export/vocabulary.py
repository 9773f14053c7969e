"""A tokenizer, chat template and sampling defaults as GGUF metadata."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.checkpoints.gguf.checkpoint import GgufCheckpoint
from numadeck.checkpoints.gguf.header import Strings
from numadeck.checkpoints.gguf.metadata import Metadata
from numadeck.checkpoints.gguf.text import NAMED_TOKENS, SAMPLING_KEYS
from numadeck.checkpoints.gguf.tokenizer_kinds import KEY, PRE_TOKENIZERS
from numadeck.checkpoints.gguf.vocabulary import build_tokenizer, library_for, named_pipeline
from numadeck.checkpoints.ollama.checkpoint import OllamaCheckpoint
from numadeck.checkpoints.text.options import as_list, token_ids
from numadeck.errors import PromptError, UnsupportedModelError
from numadeck.monitor import Monitor
from numadeck.text.model_text import ModelText
from numadeck.text.piece_model import Piece, TokenKind
from numadeck.text.piece_tokenizers import SentencePieceTokenizer
from numadeck.text.pipeline_tokenizer import PipelineTokenizer
from numadeck.text.samples import require_tokenizing
from numadeck.text.template import TemplateChat
from numadeck.text.tokenizer import Tokenizer

# Tells pre-tokenizers apart, and shows whether a rebuilt tokenizer agrees with its source.
_PROBE = (
    "Hello, I'LL say it's 1234567 camelCase x86_64!?\n\n  (naïve) 你好 a.\n/b\t 3.14 🙂  end "
    "हिन्दी かな漢字abc .txt x+=`y` \n \r\n"
)
_CHAT_PROBE = [{"role": "user", "content": "Hello there"}]
_NEVER_MERGED = -1e9


def describe_text(
    checkpoint: Checkpoint, text: ModelText, rows: int, notice: Callable[[str], None]
) -> dict[str, Any]:
    """`rows` is the embedding's size, which llama.cpp wants the vocabulary to have."""
    checkpoint = checkpoint.text_source
    if isinstance(checkpoint, GgufCheckpoint):
        stored = checkpoint.metadata.values
        kept = (key for key in stored if key.startswith(("tokenizer.", "general.sampling.")))
        own = {KEY + "model": "none"} | {key: stored[key] for key in kept}
        return (
            own | _ollama_layers(text, notice) if isinstance(checkpoint, OllamaCheckpoint) else own
        )
    if (tokenizer := text.tokenizer) is None:
        notice(f"{text.tokenizer_problem} llama.cpp can run the file on token ids alone.")
        return {KEY + "model": "none"}
    if isinstance(tokenizer, PipelineTokenizer):
        entries, values = _from_pipeline(tokenizer)
    elif isinstance(tokenizer, SentencePieceTokenizer):
        entries, values = _from_pieces(tokenizer)
    else:
        raise _unknown("its tokenizer is of a kind")
    listed = [
        entries.get(at, (f"[PAD{at}]", TokenKind.UNUSED, _NEVER_MERGED)) for at in range(rows)
    ]
    tokens, kinds, scores = zip(*listed, strict=True)
    values |= {"tokens": Strings.of(tokens), "token_type": np.array(kinds, np.int32)}
    if values["model"] == "llama":
        values["scores"] = np.array(scores, np.float32)
    ids = _special_ids(checkpoint.config, text, tokenizer, kinds)
    values |= {f"{name}_token_id": token for name, token in ids.items() if token < rows}
    values["add_bos_token"] = bool(tokenizer.prefix_ids)
    values["add_eos_token"] = bool(tokenizer.suffix_ids)
    metadata = {KEY + key: value for key, value in values.items()}
    if text.suppressed_ids:
        metadata[KEY + "suppress_tokens"] = np.array(sorted(text.suppressed_ids), np.int32)
    if difference := _difference(Metadata(metadata, "the export"), text):
        notice(f"GGUF cannot hold this tokenizer exactly: {difference}.")
    if isinstance(text.chat_format, TemplateChat):
        metadata["tokenizer.chat_template"] = text.chat_format.source
    return metadata | _sampling(text, notice)


def _ollama_layers(text: ModelText, notice: Callable[[str], None]) -> dict[str, Any]:
    notice("The file keeps its GGUF's own template, without Ollama's template and system prompt.")
    return _sampling(text, notice)


def _sampling(text: ModelText, notice: Callable[[str], None]) -> dict[str, Any]:
    if text.stop_strings:
        notice(f"GGUF cannot hold stop strings: give llama.cpp {list(text.stop_strings)} yourself.")
    if text.response_template:
        notice("GGUF cannot hold the response_template, so its replies may be divided otherwise.")
    defaults = text.sampling_defaults
    return {f"general.sampling.{name}": defaults.get(key) for key, name in SAMPLING_KEYS.items()}


def _unknown(subject: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"This model cannot be exported: {subject} that numadeck cannot name in GGUF.",
        "llama.cpp's own converter may know it.",
    )


def _from_pipeline(tokenizer: PipelineTokenizer) -> tuple[dict[int, Piece], dict[str, Any]]:
    pipeline = tokenizer.pipeline
    model = json.loads(pipeline.to_str())["model"]
    if model["type"] != "BPE":
        raise _unknown(f"its tokenizer is a {model['type']}, a kind")
    merges = [each if isinstance(each, str) else " ".join(each) for each in model["merges"]]
    entries = {at: (token, TokenKind.NORMAL, 0.0) for token, at in model["vocab"].items()}
    if model.get("byte_fallback"):
        # Sentencepiece first makes the piece with the highest score, as BPE does the first merge.
        ranks = {pair.replace(" ", "", 1): rank for rank, pair in reversed([*enumerate(merges)])}
        bytes_ = {f"<0x{byte:02X}>" for byte in range(256)}
        for token, at in model["vocab"].items():
            kind = TokenKind.BYTE if token in bytes_ else TokenKind.NORMAL
            entries[at] = (token, kind, -ranks[token] if token in ranks else _NEVER_MERGED)
        first = pipeline.encode("a", add_special_tokens=False).tokens[0]
        values = {"model": "llama", "pre": "default", "add_space_prefix": first.startswith("▁")}
    else:
        values = {"model": "gpt2", "pre": _pre_tokenizer(tokenizer), "merges": Strings.of(merges)}
    for at, added in pipeline.get_added_tokens_decoder().items():
        kind = TokenKind.CONTROL if added.special else TokenKind.USER_DEFINED
        entries[at] = (added.content, kind, 0.0)
    if (unknown := model["vocab"].get(model.get("unk_token"))) is not None:
        entries[unknown] = (model["unk_token"], TokenKind.UNKNOWN, 0.0)
    return entries, values


def _pre_tokenizer(tokenizer: PipelineTokenizer) -> str:
    if own := tokenizer.pipeline.pre_tokenizer:
        whole_words_first = getattr(tokenizer.pipeline.model, "ignore_merges", False)
        first_names = {kind: name for name, kind in reversed(PRE_TOKENIZERS.items())}
        names = [name for name, kind in PRE_TOKENIZERS.items() if first_names[kind] == name]
        names.sort(key=lambda name: PRE_TOKENIZERS[name].whole_words_first != whole_words_first)
        for name in names:
            known = named_pipeline({}, [], name).pre_tokenizer
            if known.pre_tokenize_str(_PROBE) == own.pre_tokenize_str(_PROBE):
                return name
    raise _unknown("its tokenizer cuts text in a way")


def _from_pieces(tokenizer: SentencePieceTokenizer) -> tuple[dict[int, Piece], dict[str, Any]]:
    model, entries = tokenizer.model, {}
    tests = {
        TokenKind.UNKNOWN: model.is_unknown,
        TokenKind.CONTROL: model.is_control,
        TokenKind.UNUSED: model.is_unused,
        TokenKind.BYTE: model.is_byte,
    }
    for at in range(model.get_piece_size()):
        kind = next((kind for kind, test in tests.items() if test(at)), TokenKind.NORMAL)
        entries[at] = (model.id_to_piece(at), kind, model.get_score(at))
    for spelling, at in tokenizer.added.items():
        if at != model.unk_id():
            kind = TokenKind.CONTROL if at in tokenizer.special_ids else TokenKind.USER_DEFINED
            entries[at] = (spelling, kind, 0.0)
    return entries, {"model": "llama", "pre": "default", "add_space_prefix": tokenizer.adds_space}


def _special_ids(
    config: Mapping[str, Any], text: ModelText, tokenizer: Tokenizer, kinds: tuple[TokenKind, ...]
) -> dict[str, int]:
    chat = text.chat_format
    spelled = chat.named_tokens if isinstance(chat, TemplateChat) else {}
    ids: dict[str, int] = {}
    for short, name in NAMED_TOKENS.items():
        own = tokenizer.token_id(spelled.get(f"{short}_token", ""))
        stated = sorted(token_ids(as_list(config.get(f"{short}_token_id"))))
        if name == "eos":
            stated = sorted(text.stop_ids, key=lambda token: token not in stated)
        if (token := next(iter(stated), None) if own is None else own) is not None:
            ids[name] = token
    if TokenKind.UNKNOWN in kinds:
        ids["unknown"] = kinds.index(TokenKind.UNKNOWN)
    ids |= zip(("bos",), tokenizer.prefix_ids, strict=False)
    ids |= zip(("eos",), tokenizer.suffix_ids, strict=False)
    other_ends = sorted(text.stop_ids - {ids.get("eos")}, reverse=True)
    return ids | dict(zip(("eot", "eom"), other_ends, strict=False))


def _difference(metadata: Metadata, text: ModelText) -> str | None:
    tokenizer, anywhere = text.require_tokenizer(), "some text will be cut differently"
    try:
        rebuilt = build_tokenizer(metadata)
    except Exception:  # The libraries raise plain exceptions for a vocabulary that they reject.
        require_tokenizing(library_for(metadata))
        return anywhere
    probes = {anywhere: _PROBE}
    if isinstance(text.chat_format, TemplateChat):
        with contextlib.suppress(PromptError):  # A broken template is exported as it is.
            chat = text.chat_format.render(_CHAT_PROBE, True, Monitor())
            probes["the spaces around a chat's special tokens will differ"] = chat
    probes["an accent that is typed after its letter will be cut differently"] = "cafe\u0301"
    differing = (
        why for why, probe in probes.items() if rebuilt.encode(probe) != tokenizer.encode(probe)
    )
    return next(differing, None)
