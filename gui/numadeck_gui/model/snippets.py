"""Client code for the running server, ready to paste. The key is never part of it."""

import json
import shlex
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

from numadeck.protocol.remote import Remote

Language = Literal["Python", "curl", "Settings"]
Protocol = Literal["OpenAI", "Responses", "Anthropic", "Ollama"]
_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}


class _Ask(NamedTuple):
    route: str
    method: str
    fields: dict[str, object]
    wanted: str


_HELLO: dict[str, object] = {"messages": [{"role": "user", "content": "Hello"}]}


class _Api(NamedTuple):
    provider: str  # As editors call it.
    client: str
    key_variable: str
    reply: _Ask
    base_has_version: bool = True
    base_keyword: str = "base_url"
    embedding: _Ask = _Ask(
        "/embeddings", "embeddings.create", {"input": "Hello"}, "data[0].embedding"
    )


_APIS: dict[Protocol, _Api] = {
    "OpenAI": _Api(
        "OpenAI compatible",
        "openai.OpenAI",
        "OPENAI_API_KEY",
        _Ask("/chat/completions", "chat.completions.create", _HELLO, "choices[0].message.content"),
    ),
    "Responses": _Api(
        "OpenAI, with the Responses API",
        "openai.OpenAI",
        "OPENAI_API_KEY",
        _Ask("/responses", "responses.create", {"input": "Hello"}, "output_text"),
    ),
    "Anthropic": _Api(
        "Anthropic",
        "anthropic.Anthropic",
        "ANTHROPIC_API_KEY",
        _Ask("/v1/messages", "messages.create", {"max_tokens": 512, **_HELLO}, "content[-1].text"),
        base_has_version=False,
    ),
    "Ollama": _Api(
        "Ollama",
        "ollama.Client",
        "OLLAMA_API_KEY",
        _Ask("/api/chat", "chat", _HELLO, "message.content"),
        base_has_version=False,
        base_keyword="host",
        embedding=_Ask("/api/embed", "embed", {"input": "Hello"}, "embeddings[0]"),
    ),
}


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
    language: Language,
    url: str,
    model: str,
    remote: Remote | None,
    *,
    keyed: bool,
    embeds: bool,
    protocol: Protocol = "OpenAI",
) -> str:
    """A model that embeds gets OpenAI's code where the protocol has no embeddings."""
    protocol = "OpenAI" if embeds and protocol != "Ollama" else protocol
    lines, api, reached = _tunnel(url, remote), _APIS[protocol], client_url(url, remote)
    base = reached if api.base_has_version else reached.removesuffix("/v1")
    if language == "Settings":
        key = "the server's key" if keyed else "any text"
        rows = {"Provider": api.provider, "Base URL": base, "API key": key, "Model": model}
        return "\n".join((*lines, *(f"{name + ':':<10}{value}" for name, value in rows.items())))
    if keyed:
        lines.append(f"# Set {api.key_variable} to the server's key.")
    write = _python if language == "Python" else _curl
    return "\n".join(
        (*lines, *write(api, base, model, keyed, api.embedding if embeds else api.reply))
    )


def _tunnel(url: str, remote: Remote | None) -> list[str]:
    parts = urlsplit(url)
    host = parts.hostname or ""
    if remote is None or not (host.startswith("127.") or host in ("::1", "localhost")):
        return []
    forward = f"{parts.port}:{parts.netloc}"
    return [f"# First: {shlex.join(('ssh', '-N', '-L', forward, *remote.login))}"]


def _python(api: _Api, base: str, model: str, keyed: bool, ask: _Ask) -> list[str]:
    package, client = api.client.split(".")
    return [
        f"from {package} import {client}",
        "",
        f"client = {client}(",
        f"    {api.base_keyword}={json.dumps(base)},",
        *([] if keyed or package == "ollama" else ['    api_key="none",']),
        ")",
        f"reply = client.{ask.method}(",
        f"    model={json.dumps(model, ensure_ascii=False)},",
        *(f"    {name}={json.dumps(value)}," for name, value in ask.fields.items()),
        ")",
        f"print(reply.{ask.wanted})",
    ]


def _curl(api: _Api, base: str, model: str, keyed: bool, ask: _Ask) -> list[str]:
    fields = (
        f'"{name}": {json.dumps(value)}' for name, value in {"model": model, **ask.fields}.items()
    )
    body = "{" + ",\n       ".join(fields) + "}"
    return [
        f"curl {shlex.quote(base + ask.route)} \\",
        *([f'  -H "Authorization: Bearer ${api.key_variable}" \\'] if keyed else []),
        '  -H "Content-Type: application/json" \\',
        f"  -d {shlex.quote(body)}",
    ]
