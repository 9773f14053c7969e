"""Renders chat templates for the engine: a JSON request on each line, and a JSON answer.

Jinja's sandbox keeps a template away from files and code, but not from looping for ever or filling
memory. Only a process of its own can be held to limits on those. Run as a script, which spares it
the import of numadeck.
"""

import contextlib
import json
import resource
import signal
import sys
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox


class _RefusalError(Exception):
    """The template itself turned the conversation down."""


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks replies for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (declared so by jinja)

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _refuse(message: object) -> NoReturn:
    raise _RefusalError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike jinja's own filter, this escapes no HTML and keeps the order of keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@cache
def _compile(source: str) -> jinja2.Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def _answer(request: dict[str, Any], characters: int) -> dict[str, str]:
    pieces, length = [], 0
    try:
        for piece in _compile(request["source"]).generate(request["variables"]):
            length += len(piece)
            if length > characters:
                return {"failure": f"it writes more than the limit of {characters:,} characters"}
            pieces.append(piece)
    except _RefusalError as error:
        return {"refusal": str(error)[:500]}
    except MemoryError:
        return {"failure": "it needs more memory than the limit"}
    except Exception as error:  # A template can fail in any way that Python can.
        return {"failure": str(error)[:500] or type(error).__name__}
    return {"text": "".join(pieces)}


def _serve(seconds: int, memory_bytes: int, characters: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    for line in sys.stdin.buffer:
        # Processor time, so that a busy machine fails no template. The signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        print(json.dumps(_answer(json.loads(line), characters)), flush=True)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
