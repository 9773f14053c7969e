"""Special tokens whose meaning no file states, so that they are known by their spelling."""

import re
from collections.abc import Callable

_TURN_ENDS = frozenset({
    "<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<|return|>",
    "<|call|>", "<|calls|>", "<|flush|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>",
    "<|tool_response>", "<EOT>", "_<EOT>", "[EOT]", "[e~[",
})  # fmt: skip
_TEXT_ENDS = frozenset({
    "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<｜end▁of▁sentence｜>",
    # A code model writes these once the file that it was completing is over.
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|fim_repo|>", "<|repo_name|>",
    "<fim-repo>", "<REPO>", "<reponame>", "<|file_sep|>",
})  # fmt: skip
_INFILL = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
)
# Marks that divide a reply into reasoning, tool calls and answer.
_STRUCTURE = re.compile(
    r"think|thought|reason|reflect|channel|tool|function|action|answer|response|python_tag|arg_"
    r'|<\|(start|end|begin|content|message|constrain|")\|>|\[(args|call_id)\]',
    re.IGNORECASE,
)


def turn_ends(has: Callable[[str], bool]) -> set[str]:
    """The marks that end a turn, of those that a vocabulary or template `has`."""
    marks = set(filter(has, _TURN_ENDS))
    if marks & {"<|return|>", "<|flush|>"}:  # There it only ends one message of a turn.
        marks.discard("<|end|>")
    return marks


def ending_marks(has: Callable[[str], bool]) -> set[str]:
    """Those at which llama.cpp ends any reply."""
    marks = turn_ends(has) | set(filter(has, _TEXT_ENDS))
    if "<|tool_response>" in marks:  # In Gemma 4 it is HTML.
        marks.discard("</s>")
    return marks


def structures_reply(spelling: str) -> bool:
    return bool(_STRUCTURE.search(spelling))


def infill_marks(token_id: Callable[[str], int | None]) -> tuple[int, int, int] | None:
    """The tokens before the prefix, the suffix and the middle, if the vocabulary has them."""
    for spellings in _INFILL:
        prefix, suffix, middle = map(token_id, spellings)
        if prefix is not None and suffix is not None and middle is not None:
            return prefix, suffix, middle
    return None
