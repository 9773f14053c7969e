"""A spread model with all its machines in this process, and a queue for the network."""

import dataclasses
import time
from collections import deque
from contextlib import closing

import numpy as np
from msgspec.structs import replace

from numadeck.backends.backend import LoadRequest
from numadeck.backends.creation import create_backend
from numadeck.backends.spread.backend import SpreadBackend
from numadeck.backends.spread.passage import Arrival
from numadeck.backends.spread.station import Station
from numadeck.hardware.devices import resolve_device
from numadeck.hardware.topology import read_topology
from numadeck.loading.inspection import inspect_settings
from numadeck.monitor import Monitor
from numadeck.planning.estimate import speeds_key
from numadeck.planning.machines import Machine
from numadeck.planning.spreading import SpreadPlanner
from numadeck.settings import Settings
from tests.planning.test_offload import speeds


class Queue:
    failure = None

    def __init__(self, request):
        self._request, self._arrivals, self._stations = request, deque(), []
        self.most_under_way = 0

    def open(self, monitor):
        request = self._request
        for share in request.plan.shares[:-1]:
            section = request.program.section(share.start, share.stop)
            own = dataclasses.replace(request, program=section, plan=share.plan)
            self._stations.append(
                Station(create_backend(own, monitor), request.program, share.start)
            )
        return monitor

    def send(self, note, step_bytes):
        rows = np.empty(0, np.float32)
        for station in self._stations:
            note, rows = station.pass_on(Arrival(note, rows.ravel(), time.perf_counter_ns()), None)
        assert rows.nbytes == step_bytes
        self._arrivals.append(Arrival(note, rows.ravel(), time.perf_counter_ns()))
        self.most_under_way = max(self.most_under_way, len(self._arrivals))

    def receive(self):
        return self._arrivals.popleft()

    def await_hosts(self, monitor):
        pass

    def close(self):
        for station in self._stations:
            station.backend.close()


def machines_like_this(settings, topology=None, device=None, monitor=None):
    device = resolve_device(settings)
    known = {speeds_key(device.backend, device.name): speeds(1e-10)}
    measured = replace(speeds(1e-10), beside=known)
    return tuple(Machine(host, read_topology(), device, measured) for host in (*settings.hosts, ""))


def load_spread(path, **choices):
    """With as many hosts as the model's layers allow, up to two."""
    settings = Settings(
        **{"model": str(path), "device": "cpu", "quant": "fp32", "context": 128} | choices
    )
    inspection = inspect_settings(settings, Monitor())
    checkpoint, program = inspection.checkpoint, inspection.mapped.program
    settings = replace(settings, hosts=("one", "two")[: len(program.cuts()) - 1])
    plan = SpreadPlanner(checkpoint, program, settings, machines_like_this(settings)).plan()
    request = LoadRequest(checkpoint, program, plan, settings)
    return closing(SpreadBackend(request, Monitor(), Queue, create_backend))
