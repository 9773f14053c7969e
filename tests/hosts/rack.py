"""Three hosts and the engine's machine, each in a network namespace, with a real sshd on each."""

import ctypes
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
from huggingface_hub import constants

from tests.serving.sshd import SSHD, write_script, write_ssh_files

HOME = "192.0.2.1"  # These addresses are set aside for examples, and lead nowhere.
HOSTS = ("192.0.2.2", "192.0.2.3", "192.0.2.4")


class Rack:
    def __init__(self, folder):
        self.folder = folder
        self._names = {each: f"numadeck-{os.getpid()}-{each[-1]}" for each in (HOME, *HOSTS)}
        self.sshds = {}

    @contextmanager
    def running(self):
        """The calling thread, and whatever it starts, is on the engine's machine meanwhile."""
        with ExitStack() as undo:
            for name in self._names.values():
                subprocess.run(["ip", "netns", "add", name], check=True)
                undo.callback(subprocess.run, ["ip", "netns", "delete", name])
            self._wire()
            write_ssh_files(self.folder, "192.0.2.*")
            for host in HOSTS:
                self.install(host)
                undo.callback(self._start_sshd(host).wait)
                undo.callback(self._kill_all, host)
            undo.enter_context(
                patch.dict(os.environ, PATH=f"{self.folder}/bin:{os.environ['PATH']}")
            )
            undo.callback(_enter, undo.enter_context(Path("/proc/thread-self/ns/net").open()))
            _enter(undo.enter_context(Path(f"/run/netns/{self._names[HOME]}").open()))
            while not all(self.listeners(host) for host in HOSTS):
                time.sleep(0.05)
            yield self

    @property
    def settings(self):
        return {"hosts": HOSTS, "host_program": "~/numadeck", "device": "cpu"}

    def install(self, host, prelude=""):
        """`prelude` is Python that runs before numadeck there."""
        code = f"{prelude}\nfrom numadeck.cli.main import main\nmain()"
        python = shlex.join([sys.executable, "-c", code])
        variables = f"HF_HOME={shlex.quote(constants.HF_HOME)} HF_HUB_OFFLINE=1"
        write_script(self.folder / host / "numadeck", f'{variables} exec {python} "$@"')

    def run(self, machine, command):
        inside = ["ip", "netns", "exec", self._names[machine], *command.split()]
        return subprocess.run(inside, check=True, capture_output=True, text=True).stdout

    def listeners(self, machine):
        """The local addresses of all TCP and UDP sockets that wait for strangers."""
        return [line.split()[4] for line in self.run(machine, "ss -Hlntu").splitlines()]

    def processes(self, host):
        """All but its listening sshd."""
        pids = subprocess.check_output(["ip", "netns", "pids", self._names[host]]).split()
        found = []
        for pid in set(map(int, pids)) - {self.sshds[host].pid}:
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
        return found

    def engine(self, host):
        [engine] = [each for each in self.processes(host) if each.cmdline()[-1:] == ["engine"]]
        return engine

    def _wire(self):
        self.run(HOME, "ip link add switch up type bridge")
        self.run(HOME, f"ip address add {HOME}/24 dev switch")
        for host in HOSTS:
            port, there = f"port{host[-1]}", self._names[host]
            self.run(HOME, f"ip link add {port} up master switch type veth peer lan netns {there}")
            self.run(host, f"ip address add {host}/24 dev lan")
            self.run(host, "ip link set lan up")
        for machine in self._names:  # Further interfaces, on which nothing may listen.
            self.run(machine, "ip link set lo up")
            self.run(machine, "ip link add other up type bridge")
            self.run(machine, f"ip address add 198.51.100.{machine[-1]}/24 dev other")

    def _start_sshd(self, host):
        home = self.folder / host
        options = (
            f"ListenAddress={host}",
            "PidFile=none",
            f"SetEnv=HOME={home} NUMADECK_HOME={self.folder}/home",
        )
        command = [
            SSHD,
            "-D",
            "-f",
            self.folder / "sshd_config",
            *(f"-o{each}" for each in options),
        ]
        self.sshds[host] = subprocess.Popen(["ip", "netns", "exec", self._names[host], *command])
        return self.sshds[host]

    def _kill_all(self, host):
        self.sshds[host].kill()
        for process in self.processes(host):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns")
