"""Client code for the running server, ready to paste. The key is never part of it."""

import json
import shlex
from typing import Literal
from urllib.parse import urlsplit

from numadeck.protocol.remote import Remote

Language = Literal["Python", "curl"]
_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}


def client_url(url: str, remote: Remote | None) -> str:
    """A server can listen on every address, but a client has to name one."""
    parts = urlsplit(url)
    if parts.hostname not in _EVERY_ADDRESS:
        return url
    host = _EVERY_ADDRESS[parts.hostname]
    if remote:
        host = remote.destination.rpartition("@")[2]
        host = f"[{host}]" if ":" in host else host
    return parts._replace(netloc=f"{host}:{parts.port}").geturl()


def client_snippet(
    language: Language, url: str, model: str, remote: Remote | None, *, keyed: bool, embeds: bool
) -> str:
    lines = _tunnel(url, remote)
    if keyed:
        lines.append("# Set OPENAI_API_KEY to the server's key.")
    write = _python if language == "Python" else _curl
    return "\n".join((*lines, *write(client_url(url, remote), model, keyed, embeds)))


def _tunnel(url: str, remote: Remote | None) -> list[str]:
    parts = urlsplit(url)
    host = parts.hostname or ""
    if remote is None or not (host.startswith("127.") or host in ("::1", "localhost")):
        return []
    forward = f"{parts.port}:{parts.netloc}"
    return [f"# First: {shlex.join(('ssh', '-N', '-L', forward, *remote.login))}"]


def _python(url: str, model: str, keyed: bool, embeds: bool) -> list[str]:
    call, given, wanted = (
        ("embeddings", 'input="Hello"', "data[0].embedding")
        if embeds
        else (
            "chat.completions",
            'messages=[{"role": "user", "content": "Hello"}]',
            "choices[0].message.content",
        )
    )
    return [
        "from openai import OpenAI",
        "",
        "client = OpenAI(",
        f"    base_url={json.dumps(url)},",
        *([] if keyed else ['    api_key="none",']),
        ")",
        f"reply = client.{call}.create(",
        f"    model={json.dumps(model, ensure_ascii=False)},",
        f"    {given},",
        ")",
        f"print(reply.{wanted})",
    ]


def _curl(url: str, model: str, keyed: bool, embeds: bool) -> list[str]:
    given = '"input": "Hello"' if embeds else '"messages": [{"role": "user", "content": "Hello"}]'
    body = f'{{"model": {json.dumps(model)},\n       {given}}}'
    route = "embeddings" if embeds else "chat/completions"
    return [
        f"curl {shlex.quote(f'{url}/{route}')} \\",
        *(['  -H "Authorization: Bearer $OPENAI_API_KEY" \\'] if keyed else []),
        '  -H "Content-Type: application/json" \\',
        f"  -d {shlex.quote(body)}",
    ]
