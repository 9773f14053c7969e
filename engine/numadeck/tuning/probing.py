"""Measures a machine in a few seconds, by timing made-up layers in every format."""

import math
import time
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from numadeck.architectures.mapping import map_checkpoint
from numadeck.architectures.operations import Attend, FeedForward
from numadeck.architectures.program import Program, weights_in
from numadeck.backends.backend import Backend, LoadRequest
from numadeck.backends.creation import create_backend
from numadeck.backends.native.bandwidth import probe_bandwidth
from numadeck.errors import FitError, StorageError
from numadeck.formats import FORMATS, Format
from numadeck.hardware.devices import HOST, ResolvedDevice, resolve_device, with_other_gpus
from numadeck.hardware.machine import Topology
from numadeck.hardware.topology import read_topology
from numadeck.loading.heap import release_free_memory
from numadeck.loading.random_weights import RandomCheckpoint
from numadeck.monitor import Monitor, Quiet
from numadeck.planning.estimate import (
    AttentionSpeed,
    FormatSpeed,
    MachineSpeeds,
    position_bytes,
    score_products,
    speeds_key,
)
from numadeck.planning.fit import check_fit
from numadeck.planning.plan import PAGE, LoadPlan
from numadeck.planning.planner import build_plan
from numadeck.records.speeds import store_speeds, stored_speeds
from numadeck.runtime.sequences import Extent
from numadeck.runtime.stepping import Stepper
from numadeck.settings import Settings
from numadeck.tuning.timings import Seconds, timing

_STAGE = "Measuring this machine"
_HIDDEN, _INNER, _HEAD, _HEADS = 1024, 4096, 128, 4
_GROUP = 8  # Queries for each key in the second model, whose attention waits for arithmetic.
_DEPTH = 2048
_CACHE_BYTES = 48 << 20  # That the smallest probe is well beyond.
_ROUNDS, _DECODES = 4, 6
_PATIENCE_S = 4.0  # After which no further round begins.


def machine_speeds(settings: Settings, monitor: Monitor, *, again: bool = False) -> MachineSpeeds:
    """Of the device and backend that the settings choose. The first call measures them.

    Where a model may be divided, that includes the host and any further GPUs.
    """
    topology, device = read_topology(), with_other_gpus(resolve_device(settings), settings)
    divides = settings.cpu_experts is not None or settings.device_layers is not None
    has_host = device.abilities.accelerates and (device.kind != "cpu" or divides)
    found = {}
    for each in (*device.each, *[HOST] * has_host):
        alone = replace(each, others=())
        speeds = None if again else stored_speeds(topology, alone, settings.isa)
        speeds = speeds or _measure_and_store(settings, topology, alone, monitor)
        found[speeds_key(each.backend, each.name)] = replace(speeds, beside={})
    own = next(iter(found.values()))
    return replace(own, beside=found) if device.abilities.accelerates else own


def _measure_and_store(
    settings: Settings, topology: Topology, device: ResolvedDevice, monitor: Monitor
) -> MachineSpeeds:
    own = Settings(isa=settings.isa, compile="off", cpu_experts=0, device_layers="all")
    try:
        speeds = _measure(own, topology, device, monitor)
    finally:
        release_free_memory()
    if device.kind != "cpu":
        from numadeck.backends.torch.bandwidth import link_costs

        crossing_s, link_byte_s = link_costs(device.name)
        speeds = replace(speeds, crossing_s=crossing_s, link_byte_s=link_byte_s)
    try:
        store_speeds(speeds, topology, device, settings.isa)
    except StorageError as error:
        monitor.warn(f"The measurement of this machine is not kept. {error}")
    return speeds


@dataclass(frozen=True)
class _Times:
    """By operation."""

    decode: Seconds
    prefill: Seconds
    host_s: float


class _Probe:
    """One layer for each format, and a last one in which a prompt's tokens may be dropped."""

    def __init__(
        self, formats: list[Format], inner: int, group: int, depth: int, settings: Settings
    ) -> None:
        self.depth, hidden = depth, min(_HIDDEN, inner)
        config = {
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 256,
            "hidden_size": hidden, "intermediate_size": inner, "head_dim": _HEAD,
            "num_hidden_layers": len(formats) + 1, "max_position_embeddings": depth + PAGE,
            "num_attention_heads": _HEADS * group, "num_key_value_heads": _HEADS,
        }  # fmt: skip
        self._checkpoint = RandomCheckpoint("probe", config, "generate")
        self.program: Program = map_checkpoint(self._checkpoint, "generate").program
        self.networks = self._places(FeedForward)[:-1]
        self.attentions = self._places(Attend)
        self._formats = {
            weight.name: format
            for at, format in zip(self.networks, formats, strict=True)
            for weight in weights_in(self.program.operations[at])
            if not weight.is_vector
        }
        self._settings = replace(settings, quant="q4_0", context=depth + PAGE, batch=PAGE)

    def plan(self, topology: Topology, device: ResolvedDevice, threads: int | None) -> LoadPlan:
        settings = replace(self._settings, threads=threads)
        return build_plan(self._checkpoint, self.program, settings, topology, device, self._formats)

    def load(self, topology: Topology, device: ResolvedDevice, monitor: Monitor) -> Backend:
        plan = self.plan(topology, device, None)
        if not (fit := check_fit(plan, self.program, topology, device)).fits:
            cause = f"The machine cannot be measured now. {' '.join(fit.problems)}"
            raise FitError(cause, "Unload the model or free some memory.")
        checkpoint = self._checkpoint.quantized_for(self.program, plan)
        return create_backend(LoadRequest(checkpoint, self.program, plan, self._settings), monitor)

    def time(self, backend: Backend, monitor: Monitor) -> _Times:
        """In turns, so that both halves see the same moods of the machine."""
        stepper, extent = Stepper(backend), Extent(0, self.depth + PAGE)
        sequence = stepper.open(extent)
        text = [at % 256 for at in range(self.depth)]
        stepper.feign(sequence, text, monitor)
        deadline, totals = time.monotonic() + _PATIENCE_S, []
        with timing(backend) as timings:
            for inputs in [*[text[:1]] * _DECODES, text[:PAGE]] * _ROUNDS:
                started = time.perf_counter()
                stepper.step({sequence: inputs}, monitor)
                totals.append(time.perf_counter() - started)
                stepper.cache.rewind(sequence, self.depth)
                if len(inputs) > 1 and time.monotonic() > deadline:
                    break
        spans, is_decode = timings.spans(), np.array([each.tokens == 1 for each in timings.steps])
        host_s = float(np.mean((totals - spans.sum(1))[is_decode]))
        return _Times(_typical(spans[is_decode]), _typical(spans[~is_decode]), host_s)

    def attention(self, times: Seconds, plan: LoadPlan, tokens: int) -> tuple[float, float, float]:
        """For one position and token: bytes, products and seconds."""
        op = self.program.attentions[0]
        seconds = float(np.median(times[self.attentions])) / (tokens * (self.depth + tokens / 2))
        return (
            position_bytes(plan.cache.format, op.cache),
            score_products(op.heads, op.cache),
            seconds,
        )

    def _places(self, kind: type) -> list[int]:
        return [at for at, op in enumerate(self.program.operations) if isinstance(op, kind)]


def _measure(
    settings: Settings, topology: Topology, device: ResolvedDevice, monitor: Monitor
) -> MachineSpeeds:
    quiet, is_cpu = Quiet(monitor), device.kind == "cpu"
    scale = max(1, math.ceil(sum(cache.size_bytes for cache in topology.caches) / _CACHE_BYTES))
    inner = _INNER * (scale if is_cpu else 8)
    if is_cpu and device.abilities.imports_torch:
        inner = _INNER // 8  # It waits for unpacking, whatever the caches hold.
    formats = [row.name for row in FORMATS.values()]
    wide = _Probe(formats, inner, 1, _DEPTH * scale, settings)
    small = _Probe(["q4_0"] * 2, 256, _GROUP, _DEPTH * scale, settings)

    monitor.progress(_STAGE, 0, 3, "steps")
    with closing(small.load(topology, device, quiet)) as backend:
        brief = small.time(backend, quiet)
    operation_s = float(brief.decode[0] + np.median(brief.decode[small.networks])) / 2
    monitor.progress(_STAGE, 1, 3, "steps")
    with closing(wide.load(topology, device, quiet)) as backend:
        plan, times = backend.plan, wide.time(backend, quiet)
        threads, shards = sum(plan.threads), len(plan.shards)
        lone = times.decode * threads / shards
        if backend.replan(wide.plan(topology, device, shards)):
            lone = _decode_briefly(backend, quiet)
    monitor.progress(_STAGE, 2, 3, "steps")
    bandwidth = probe_bandwidth(topology, quiet) if is_cpu else None
    monitor.progress(_STAGE, 3, 3, "steps")

    def speed(at: int) -> FormatSpeed:
        weights = sum(each.parameters for each in weights_in(wide.program.operations[at]))
        decode_s = max(times.decode[at] - operation_s, times.decode[at] / 2)
        further_s = max(times.prefill[at] - times.decode[at], times.prefill[at] / PAGE) / (PAGE - 1)
        return FormatSpeed(*(float(each / weights) for each in (decode_s, further_s, lone[at])))

    decodes = wide.attention(times.decode, plan, 1), small.attention(brief.decode, plan, 1)
    prefills = wide.attention(times.prefill, plan, PAGE), small.attention(brief.prefill, plan, PAGE)
    return MachineSpeeds(
        threads=threads,
        shards=shards,
        formats=dict(zip(formats, map(speed, wide.networks), strict=True)),
        decode_attention=_solve(np.array(decodes), power=2),
        prefill_attention=_solve(np.array(prefills), power=1),
        operation_s=operation_s,
        step_s=times.host_s,
        bandwidth=bandwidth,
    )


def _typical(spans: Seconds) -> Seconds:
    """Each operation's median, plus its share of the interruptions that a whole step meets."""
    medians = np.median(spans, 0)
    steps = np.sort(spans.sum(1))[: max(1, len(spans) - 1)]  # The slowest met cold memory.
    return np.asarray(medians * max(1, steps.mean() / medians.sum()))


def _decode_briefly(backend: Backend, monitor: Monitor) -> Seconds:
    stepper, extent = Stepper(backend), Extent(0, 1)
    sequence = stepper.open(extent)
    with timing(backend) as timings:
        for _ in range(3):
            stepper.step({sequence: [0]}, monitor)
    return np.asarray(np.median(timings.spans(), 0))


def _solve(rows: Seconds, power: int) -> AttentionSpeed:
    """The costs of a byte and of a product whose powers add up to those of both timings."""
    costs = np.linalg.solve(rows[:, :2] ** power, rows[:, 2] ** power)
    return AttentionSpeed(*(np.maximum(costs, 0) ** (1 / power)).tolist())
