"""The real command, in a process of its own."""

import signal
import subprocess
import sys

PROGRAM = [sys.executable, "-m", "numadeck"]


def start(*arguments, python_flags=(), **options):
    return subprocess.Popen(
        [PROGRAM[0], *python_flags, *PROGRAM[1:], *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


def in_shell(script, *arguments, within=()):
    """`numadeck` is the command in `script`, and `arguments` are $1 and on."""
    prelude = 'numadeck() { "$0" -m numadeck "$@"; }; '
    command = [*within, "bash", "-c", prelude + script, sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def assert_refused(done, words):
    assert (done.returncode, done.stderr.count("Error")) == (1, 1), done.stderr
    assert words in done.stderr
    assert "unexpected" not in done.stderr
