"""A real sshd on loopback with its own keys, behind a relay that can fail."""

import contextlib
import getpass
import os
import select
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from numadeck.protocol.remote import parse_remote

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


@pytest.fixture
def sshd(tmp_path_factory, monkeypatch):
    assert SSHD, "this test needs OpenSSH's server, as in the package openssh-server"
    with contextlib.closing(Sshd(tmp_path_factory.mktemp("sshd"))) as server:
        monkeypatch.setenv("PATH", f"{server.folder}/bin:{os.environ['PATH']}")
        engine = f'echo Welcome; exec {shlex.quote(sys.executable)} -m numadeck "$@"'
        server.script("it's $here; too/numadeck", engine)
        server.remote = parse_remote(server.address, "~/it's $here; too/numadeck")
        yield server


def write_script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def write_ssh_files(folder, known_as):
    """Keys, both configurations, and in `bin` an ssh that uses nothing else."""
    if os.getuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # Its service would have made this.
    for name in ("host", "user"):
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
        subprocess.run(keygen, check=True)
    shutil.copy(folder / "user.pub", folder / "authorized")
    host_key = (folder / "host.pub").read_text()
    (folder / "known").write_text(f"{known_as} {host_key}")
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/host\nAuthorizedKeysFile {folder}/authorized\nStrictModes no\n"
        "UsePAM no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        f"PermitUserRC no\nSetEnv HOME={folder} NUMADECK_HOME={folder}/home\n"
    )
    (folder / "ssh_config").write_text(
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known\nGlobalKnownHostsFile /dev/null\n"
    )
    configured = shlex.join([shutil.which("ssh"), "-F", f"{folder}/ssh_config"])
    write_script(folder / "bin/ssh", f'exec {configured} "$@"')


class Sshd:
    """Each connection gets an sshd in inetd mode, so the relay's port is the only one."""

    def __init__(self, folder):
        self.folder = folder
        self.is_silent = False
        self._processes, self._sockets = [], []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.address = f"{getpass.getuser()}@127.0.0.1:{self.port}"
        write_ssh_files(folder, f"[127.0.0.1]:{self.port}")
        threading.Thread(target=self._accept, daemon=True).start()

    def script(self, name, text):
        return write_script(self.folder / name, text)

    def cut(self):
        for each in self._sockets:
            _shut(each)

    def close(self):
        _shut(self._listener)
        self.cut()
        for process in self._processes:
            process.kill()
            process.wait()
        for each in (self._listener, *self._sockets):
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                outer, _ = self._listener.accept()
                inner, theirs = socket.socketpair()
                self._sockets += [outer, inner]
                command = [SSHD, "-i", "-e", "-f", self.folder / "sshd_config"]
                with theirs:
                    self._processes.append(subprocess.Popen(command, stdin=theirs, stdout=theirs))
                threading.Thread(target=self._relay, args=(outer, inner), daemon=True).start()

    def _relay(self, outer, inner):
        with contextlib.suppress(OSError, ValueError):
            while True:
                source = select.select([outer, inner], [], [])[0][0]
                if self.is_silent:
                    return  # Both ends stay open, and never hear from each other again.
                if not (data := source.recv(1 << 16)):
                    break
                (inner if source is outer else outer).sendall(data)
        _shut(outer)
        _shut(inner)


def _shut(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
