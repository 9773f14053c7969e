"""Reads the addresses of other machines, and what is said about them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from numadeck.settings.readers import Reader, Unreadable, whole, word

MAX_HOSTS = 31
# Nothing that ssh could take for an option, or that a ProxyCommand's shell would interpret.
_ADDRESS = re.compile(
    r"(?:(?P<user>\w[\w.@+-]*)@)?"
    r"(?:(?P<name>\w[\w.-]*)|\[(?P<ipv6>[0-9a-f:.]+)\])"
    r"(?::(?P<port>\d{1,5}))?",
    re.ASCII | re.IGNORECASE,
)


class Login(NamedTuple):
    destination: str
    port: int | None


def read_login(address: str) -> Login:
    """From [USER@]HOST[:PORT]. Raises `Unreadable`."""
    found = _ADDRESS.fullmatch(address.removeprefix("ssh://"))
    if not found or not 0 < int(found["port"] or 22) < 1 << 16:
        raise Unreadable
    user = f"{found['user']}@" if found["user"] else ""
    port = int(found["port"]) if found["port"] else None
    return Login(user + (found["name"] or found["ipv6"]), port)


class HostList(Reader):
    wanted = f"up to {MAX_HOSTS} different machines, as me@rack2,me@rack3:2222"

    def read(self, value: object) -> tuple[str, ...]:
        hosts = () if word(value) in ("off", "none") else _items(value)
        if len(hosts) > MAX_HOSTS or len(set(map(read_login, hosts))) < len(hosts):
            raise Unreadable
        return hosts

    def spell(self, value: tuple[str, ...]) -> str:
        return ",".join(value)


class ProgramPath(Reader):
    wanted = "a program's path, such as ~/venv/bin/numadeck"

    def read(self, value: object) -> str:
        path = str(value).strip()
        # Shells disagree on backslashes inside quotes.
        if not path.isprintable() or path.startswith("-") or "\\" in path:
            raise Unreadable
        return path


class LayerCounts(Reader):
    wanted = "a number of layers from 1 for each host, as 20,16"

    def read(self, value: object) -> tuple[int, ...]:
        return tuple(whole(item, 1, 1 << 16) for item in _items(value))

    def spell(self, value: tuple[int, ...]) -> str:
        return ",".join(map(str, value))


def _items(value: object) -> tuple[str, ...]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(str(item).strip() for item in value)
    return tuple(filter(None, re.split(r"[\s,;]+", str(value))))
