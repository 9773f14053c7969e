"""Runs the examples of the README and the manual.

An example is a `python` block that imports numadeck or openai, or a `numadeck` command in an `sh`
block. MODEL stands for the default model. A server takes a free port and stays up for the rest of
its page. Commands that open the window, and those in a block after a `<!-- not run: why -->` line,
only have their flags checked.
"""

import contextlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from numadeck.settings import DEFAULT_MODEL

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n+)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
IMPORT = re.compile(r"^(?:import|from) (?:numadeck|openai)\b", re.MULTILINE)
COMMAND = re.compile(r"^(?:\$ )?(?:\.venv/bin/)?numadeck((?: .+)?)$", re.MULTILINE)
SHOWN_ADDRESS = "http://127.0.0.1:8000"


def examples_in(page):
    for is_left_out, language, code in BLOCK.findall(page.read_text()):
        if language == "python" and IMPORT.search(code) and not is_left_out:
            yield [sys.executable, "-c", code]
        elif language in ("sh", "bash", "shell", "console"):
            for line in COMMAND.findall(code.replace("\\\n", "")):
                words = shlex.split(line, comments=True)
                words = [DEFAULT_MODEL if word == "MODEL" else word for word in words]
                if is_left_out or words[:1] in ([], ["gui"]):
                    words.append("--help")
                yield [sys.executable, "-m", "numadeck", *words]


@contextlib.contextmanager
def serving(command):
    options = ["--host", "127.0.0.1", "--port", "0", "--json"]
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE) as server:
        try:
            yield json.loads(server.stdout.readline())["url"].removesuffix("/v1")
        finally:
            server.kill()


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in PAGES if any(examples_in(page))]


def test_the_references_have_examples():
    expected = {"README.md", "cli.md", "python.md", "http.md", "remote.md", "tuning.md"}
    assert expected <= {page.name for page in PAGES}


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    with contextlib.ExitStack() as servers:
        address = None
        for command in examples_in(page):
            if command[3:4] == ["serve"] and "--help" not in command:
                address = servers.enter_context(serving(command))
                continue
            if SHOWN_ADDRESS in command[-1]:
                assert address, "A client needs a `numadeck serve` example before it."
                command[-1] = command[-1].replace(SHOWN_ADDRESS, address)
            done = subprocess.run(
                command, cwd=tmp_path, capture_output=True, text=True, timeout=600
            )
            assert done.returncode == 0, f"{shlex.join(command)}\n{done.stderr}"
