"""Whatever is public is promised for ever, so the manual must name all of it."""

import re
from pathlib import Path

import pytest

import numadeck
from numadeck.generation.results import LabelScore, Piece, ReplyStats, Reward, TokenLogprob

RECORDS = (Piece, ReplyStats, TokenLogprob, LabelScore, Reward)
NAMES = {
    "package": numadeck.__all__,
    "Model": [name for name in vars(numadeck.Model) if not name.startswith("_")],
    **{record.__name__: record.__struct_fields__ for record in RECORDS},
}


@pytest.mark.parametrize("owner", NAMES)
def test_the_manual_names_everything_public(owner):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")
    assert set(NAMES[owner]) <= set(re.findall(r"`(?:numadeck\.)?(\w+)[`(]", page))
