"""What a reply makes of the special tokens that a model writes."""

from itertools import pairwise

import pytest
import tokenizers
import torch

import numadeck
from tests.checkpoints.samples import write_json
from tests.support.tiny_models import tiny_model

HELLO = [{"role": "user", "content": "Hi"}]
MARKS = ["<|halt|>", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "<pad>"]


def scripted(*chain, **generation):
    """A model that answers with these tokens, and then ends its turn."""
    model = tiny_model(tokenizer=True, hidden_size=288, num_hidden_layers=1)
    tokenizer = tokenizers.Tokenizer.from_file(str(model.path / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKS)
    ids = [*map(tokenizer.token_to_id, [*chain, "<|im_end|>"])]
    tensors = {name: torch.full_like(each, "norm" in name) for name, each in model.tensors.items()}
    tensors["model.embed_tokens.weight"].fill_diagonal_(1)
    tensors["lm_head.weight"][ids[0]] = 1
    for token, successor in pairwise(ids):
        tensors["lm_head.weight"][successor, token] = 2
    path = model.variant(tensors=tensors).path
    tokenizer.save(str(path / "tokenizer.json"))
    write_json(path / "generation_config.json", generation)
    return numadeck.load(str(path), device="cpu", quant="fp32", threads=1)


def reply(model, **sampling):
    pieces = list(model.chat(HELLO, temperature=0, max_tokens=9, **sampling))
    return "".join(piece.text for piece in pieces), pieces[-1].stats.generated_tokens


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|halt|>", ("ab", 3)),
        ("b<|halt|>c", ("a", 4)),
        ("<|", ("ab", 3)),
        ("bc", ("a", 4)),
        ("<|halt|>x", ("abcd", 6)),
        ("alt", ("abcd", 6)),
        ("d<|im_end|>", ("abc", 6)),
    ],
)
def test_a_stop_string_sees_special_tokens(stop, expected):
    with scripted("a", "b", "<|halt|>", "c", "d") as model:
        assert reply(model, stop=stop) == expected


def test_the_marks_of_reasoning_and_tools_stay_in_the_text():
    with scripted("[THINK]", "x", "[/THINK]", "<pad>", "a", "[TOOL_CALLS]") as model:
        assert reply(model)[0] == "[THINK]x[/THINK]a[TOOL_CALLS]"
        assert reply(model, stop="[/THINK]")[0] == "[THINK]x"


def test_a_suppressed_token_is_never_chosen():
    with scripted("a", "b", suppress_tokens=[258]) as model:
        assert reply(model) == ("ababababa", 9)
