"""What a reply makes of the special tokens that a model writes."""

import pytest

import numadeck
from tests.support.scripted import scripted_model

HELLO = [{"role": "user", "content": "Hi"}]
MARKS = ["<|halt|>", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "<pad>"]


def scripted(*chain, **generation):
    """A model that answers with these tokens, and then ends its turn."""
    path = scripted_model(*chain, special=MARKS, generation=generation)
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
