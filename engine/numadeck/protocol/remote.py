"""An engine on another machine, started through the system's ssh."""

import re
import shlex
from dataclasses import dataclass

from numadeck.errors import EngineError, SettingsError
from numadeck.protocol.client import EngineClient
from numadeck.settings.hosts import ProgramPath, read_login
from numadeck.settings.readers import Unreadable

_CANCEL_GRACE_S = 3.0  # A cancel has to cross the network twice.
_SSH_FAILED, _NOT_RUNNABLE, _NOT_FOUND = 255, 126, 127
_TRY_BY_HAND = "Run `{ssh}` in a terminal"
# What ssh prints when it gives up, then the cause and the remedy.
_SSH_FAILURES = (
    (
        "IDENTIFICATION HAS CHANGED",
        "The host key of {host} has changed.",
        f"{_TRY_BY_HAND} to see the details, and ask its administrator why.",
    ),
    (
        "Host key verification failed",
        "The host key of {host} is not known yet.",
        f"{_TRY_BY_HAND} once, to check and accept it.",
    ),
    (
        r"Permission denied \(|Too many authentication failures",
        "{host} refused the login.",
        "numadeck cannot ask for a password: install your key there with ssh-copy-id, and unlock "
        "it here with ssh-add.",
    ),
    (
        "Could not resolve hostname",
        "There is no machine called {host}.",
        "Check the spelling and the network.",
    ),
    (
        "connect to host|banner exchange",
        "{host} cannot be reached.",
        "Check the network and the port, and that sshd runs there.",
    ),
)


@dataclass(frozen=True, slots=True)
class Remote:
    """Made by `parse_remote`."""

    label: str  # As the user wrote it.
    destination: str
    port: int | None
    program: str

    @property
    def login(self) -> tuple[str, ...]:
        """The arguments that name this machine to ssh."""
        return (*(("-p", str(self.port)) if self.port else ()), "--", self.destination)


def parse_remote(address: str, program: str = "numadeck") -> Remote:
    """`address` is [USER@]HOST[:PORT], and `program` is numadeck's path on that machine."""
    address, program = address.strip(), program.strip() or "numadeck"
    try:
        login = read_login(address)
    except Unreadable:
        raise SettingsError(
            f"{address!r:.80} is not a machine's address.",
            "Give USER@HOST, USER@HOST:PORT, or a name from your ssh configuration.",
        ) from None
    try:
        return Remote(address, *login, ProgramPath().read(program))
    except Unreadable:
        raise SettingsError(
            f"{program!r:.80} is not a program's path.", "Give one such as ~/venv/bin/numadeck."
        ) from None


def connect(remote: Remote, patience_s: int = 20, connect_s: int = 15) -> EngineClient:
    """A client whose engine runs there. Either side gives up after `patience_s` of silence."""
    options = {
        "BatchMode": "yes",  # There is no terminal to ask on.
        "ConnectTimeout": connect_s,
        "ServerAliveInterval": max(patience_s // 4, 1),
        "ServerAliveCountMax": 3,
        "RemoteCommand": "none",
    }
    flags = (f"-o{name}={value}" for name, value in options.items())
    home = "~/" if remote.program.startswith("~/") else ""
    command = f"{home}{shlex.quote(remote.program.removeprefix(home))} engine"
    return EngineClient(
        ("ssh", "-T", *flags, *remote.login, command),
        cancel_grace_s=_CANCEL_GRACE_S,
        patience_s=patience_s,
        explain=lambda status, output, was_ready: _explain(remote, status, output, was_ready),
    )


def _explain(remote: Remote, status: int, output: list[str], was_ready: bool) -> EngineError | None:
    host, last = remote.label, f" The last message was: {output[-1]}" if output else ""
    if was_ready:
        # ssh has one status for a broken link and for a command that a signal ended.
        if status != _SSH_FAILED and status >= 0:
            return None
        return EngineError(
            f"The link to {host} was lost, or its engine was killed.{last}",
            "Reconnect and load the model again. The old engine ends by itself.",
        )
    if status in (_NOT_FOUND, _NOT_RUNNABLE):
        return EngineError(
            f"{host} has no program {remote.program} that can be run.",
            "Install numadeck there, or give its path as the remote program, such as "
            "~/venv/bin/numadeck. Commands over ssh often get a shorter PATH than a login.",
        )
    if status != _SSH_FAILED:
        return EngineError(
            f"{remote.program} on {host} ended before the engine started.{last}",
            "Check that the same version of numadeck is installed and works there.",
        )
    ssh = shlex.join(("ssh", *(word for word in remote.login if word != "--")))
    for pattern, cause, remedy in _SSH_FAILURES:
        if re.search(pattern, "\n".join(output)):
            return EngineError(cause.format(host=host) + last, remedy.format(ssh=ssh))
    return EngineError(
        f"ssh could not connect to {host}.{last}", _TRY_BY_HAND.format(ssh=ssh) + " to see why."
    )
