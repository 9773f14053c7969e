"""The tokenizers that a GGUF file may name."""

from numadeck.checkpoints.gguf.metadata import Metadata
from numadeck.checkpoints.text import patterns
from numadeck.errors import UnsupportedModelError

KEY = "tokenizer.ggml."
_GPT2_PATTERN = None
PRE_TOKENIZERS = {
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe"), patterns.LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), patterns.QWEN),
    **dict.fromkeys(("gpt-2", "smollm", "refact", "starcoder"), _GPT2_PATTERN),
    "tekken": patterns.TEKKEN,
}


def check_tokenizer_kind(metadata: Metadata) -> None:
    """Refuse a tokenizer that could only be guessed at: wrong ids would go unnoticed."""
    model, pre = metadata.get(KEY + "model", str), metadata.get(KEY + "pre", str)
    if model not in {None, "none", "no_vocab", "llama", "gpt2"}:
        raise UnsupportedModelError(
            f"{metadata.label} has a tokenizer of the unknown kind {model!r:.80}.",
            "Use the model's safetensors release.",
        )
    if model == "gpt2" and pre not in PRE_TOKENIZERS:
        raise UnsupportedModelError(
            f"{metadata.label} has the unknown pre-tokenizer {pre or 'default'!r:.80}.",
            f"numadeck knows {', '.join(PRE_TOKENIZERS)}. Use the model's safetensors release.",
        )
