"""Runs the manual's examples.

An example is a `python` block that imports numadeck, or a `numadeck` command in an `sh` block.
A `<!-- not run: why -->` line before a block leaves it out. MODEL stands for the default model.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from numadeck.settings import DEFAULT_MODEL

DOCS = Path(__file__).parents[2] / "docs"
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n+)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
IMPORT = re.compile(r"^(import numadeck|from numadeck import)\b", re.MULTILINE)


def examples_in(page):
    for is_left_out, language, code in BLOCK.findall(page.read_text()):
        if is_left_out:
            continue
        if language == "python" and IMPORT.search(code):
            yield [sys.executable, "-c", code]
        elif language in ("sh", "bash", "shell", "console"):
            for line in re.findall(r"^(?:\$ )?numadeck (.+)$", code.replace("\\\n", ""), re.M):
                words = shlex.split(line, comments=True)
                words = [DEFAULT_MODEL if word == "MODEL" else word for word in words]
                yield [sys.executable, "-m", "numadeck", *words]


PAGES = [page for page in sorted(DOCS.glob("*.md")) if any(examples_in(page))]


def test_the_references_have_examples():
    assert {"cli.md", "python.md"} <= {page.name for page in PAGES}


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    for command in examples_in(page):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, f"{shlex.join(command)}\n{done.stderr}"
