"""How fast a plan would run, reckoned from a short measurement of the machine."""

import math
from collections.abc import Sequence
from itertools import pairwise

import msgspec

from numadeck.architectures.operations import Attend, PagedCache, RouteExperts
from numadeck.architectures.program import Program
from numadeck.architectures.recurrent import Recurrent
from numadeck.architectures.sparse import AttendSparse, Choose
from numadeck.architectures.weights import Weight
from numadeck.formats import FORMATS, KvFormat
from numadeck.planning import footprint
from numadeck.planning.ceiling import Bandwidth, host_ceiling
from numadeck.planning.parts import operation_owners
from numadeck.planning.plan import PAGE, LoadPlan
from numadeck.planning.traffic import Traffic, cache_readings

PROMPT, REPLY = 256, 64  # Tokens, as in `bench`.
_SOFTMAX = 32  # What one score costs beyond its products, in products.
_STATE_PRODUCTS = 4  # For each value of a recurrent state: decay, recall, update and read.
_ROUTING_OPERATIONS = 4  # What routing and summing the experts cost, in plain operations.


class FormatSpeed(msgspec.Struct, frozen=True):
    """Seconds for one weight that comes from memory."""

    decode_s: float
    prefill_s: float  # For each further token.
    lone_decode_s: float  # With one thread for each shard.


class AttentionSpeed(msgspec.Struct, frozen=True):
    byte_s: float  # Of the KV cache, for each token.
    product_s: float


class MachineSpeeds(msgspec.Struct, frozen=True):
    """Of one executor on one device, with its default threads."""

    threads: int
    shards: int
    formats: dict[str, FormatSpeed]
    decode_attention: AttentionSpeed
    prefill_attention: AttentionSpeed
    operation_s: float  # What even the smallest takes.
    step_s: float  # On the host.
    bandwidth: Bandwidth | None  # None on an accelerator.
    # Between the host and an accelerator.
    crossing_s: float = 0.0
    link_byte_s: float = 0.0
    # Of the executors that a model can be divided with, by `speeds_key`.
    beside: dict[str, "MachineSpeeds"] = {}


class SpeedEstimate(msgspec.Struct, frozen=True):
    """Tokens a second for one user, without drafting. Never to be shown as a measurement."""

    decode_tps: float
    prefill_tps: float


def score_products(heads: int, cache: PagedCache) -> int:
    """What attending to one position takes."""
    return heads * (cache.key_width + (cache.value_width or cache.key_width) + _SOFTMAX)


def position_bytes(format: KvFormat, cache: PagedCache) -> float:
    return cache.kv_heads * footprint.cache_tile_bytes(format, cache) / PAGE


def speeds_key(backend: str, device: str) -> str:
    return f"{backend} on {device}"


def read_limit(plan: LoadPlan, traffic: Traffic, speeds: MachineSpeeds | None) -> float | None:
    """Bytes a second that the plan's nodes and placement allow."""
    known = (each.bandwidth for each in (speeds, *speeds.beside.values())) if speeds else ()
    bandwidth = next(filter(None, known), None)
    ceiling = bandwidth and host_ceiling(plan, traffic, bandwidth)
    return ceiling.bytes_per_second if ceiling else None


def estimate_speed(
    plan: LoadPlan, program: Program, speeds: MachineSpeeds, limit: float | None, depth: int = 0
) -> SpeedEstimate | None:
    """None if a part of the plan runs on something that has not been measured."""
    keys = [speeds_key(part.backend, part.device) for part in plan.each_part]
    estimator = Estimator(plan, program, speeds, limit, sum(plan.each_part[0].threads), depth)
    owners = [keys[owner] for owner in operation_owners(plan)]
    return estimator.estimate(owners, streams=any(part.stream_bytes for part in plan.parts))


class Estimator:
    """For a plan's formats, wherever its operations run."""

    def __init__(
        self,
        plan: LoadPlan,
        program: Program,
        speeds: MachineSpeeds,
        limit: float | None,
        threads: int,
        depth: int = 0,
    ) -> None:
        self._program, self._chunk = program, min(PROMPT, plan.batch)
        self._speeds = speeds.beside or {speeds_key(plan.backend, plan.device): speeds}
        sizes = {each.name: sum(each.shard_bytes) for each in plan.weights}
        self._expert_bytes = {
            at: sum(sizes[stack.name] for stack in op.stacks)
            for at, op in enumerate(program.operations)
            if isinstance(op, RouteExperts)
        }
        steps = (1, depth + REPLY // 2), (self._chunk, depth + PROMPT // 2)
        self._seconds = {
            key: [_Costs(plan, program, own, limit, threads).step(*step) for step in steps]
            for key, own in self._speeds.items()
        }

    def token_s(self, key: str) -> list[float]:
        """By operation and then for the head, what decoding takes on one executor."""
        return self._seconds[key][0]

    def estimate(self, owners: Sequence[str], *, streams: bool) -> SpeedEstimate | None:
        """`owners` has the `speeds_key` of each operation, and then of the head."""
        if not self._speeds.keys() >= set(owners):
            return None
        last = self._speeds[owners[-1]]
        crossings = sum(one != other for one, other in pairwise(owners))
        rates = []
        for kind, tokens in enumerate((1, self._chunk)):
            seconds = [self._seconds[owner][kind][at] for at, owner in enumerate(owners)]
            for at, size in self._expert_bytes.items() if streams else ():
                visiting = max(size * last.link_byte_s, self._seconds[owners[-1]][kind][at])
                seconds[at] = min(seconds[at], visiting)
            crossing = last.crossing_s + 4 * tokens * self._program.hidden_size * last.link_byte_s
            rates.append(tokens / (last.step_s + sum(seconds) + crossings * crossing))
        return SpeedEstimate(*rates)


class _Costs:
    def __init__(
        self,
        plan: LoadPlan,
        program: Program,
        speeds: MachineSpeeds,
        limit: float | None,
        threads: int,
    ) -> None:
        self._plan, self._program, self._speeds = plan, program, speeds
        self._formats = {each.name: each.format for each in plan.weights}
        is_host = speeds.bandwidth is not None
        self._byte_s = 1 / limit if limit and is_host else 0.0
        # Threads beyond the default share cores, and add little.
        self._threads = min(threads, speeds.threads) if is_host else speeds.threads
        self._slower = speeds.threads / self._threads

    def step(self, tokens: int, length: int) -> list[float]:
        """By operation, the head last."""
        program, least = self._program, self._speeds.operation_s
        seconds = self._attention(tokens, length)
        for at, (op, weights) in enumerate(
            zip(program.operations, program.multiplied, strict=False)
        ):
            seconds[at] += least
            share, stacks = 1.0, tuple[Weight, ...]()
            if isinstance(op, RouteExperts):
                seconds[at] += _ROUTING_OPERATIONS * least
                share, stacks = op.routing.top_k / op.count, op.stacks
            for weight in weights:
                if stacks and weight not in stacks:  # A router stays behind when its experts leave.
                    seconds[max(at - 1, 0)] += self._matrix(weight, tokens, 1.0)
                else:
                    seconds[at] += self._matrix(weight, tokens, share)
        return [*seconds, sum(self._matrix(head, 1, 1.0) for head in program.multiplied[-1])]

    def _matrix(self, weight: Weight, tokens: int, share: float) -> float:
        format = self._formats[weight.name]
        speed, read = self._speeds.formats[format], 1 - (1 - share) ** tokens
        first_s = max(
            speed.decode_s,
            speed.lone_decode_s * self._speeds.shards / self._threads * (self._slower > 1),
            FORMATS[format].bits_per_weight / 8 * self._byte_s,
        )
        further_s = max(tokens * share - read, 0) * speed.prefill_s * self._slower
        return weight.parameters * (read * first_s + further_s)

    def _attention(self, tokens: int, length: int) -> list[float]:
        program, is_decode = self._program, tokens == 1
        speed = self._speeds.decode_attention if is_decode else self._speeds.prefill_attention

        def token_s(size: float, products: float) -> float:
            reading, computing = size * speed.byte_s, products * speed.product_s * self._slower
            if is_decode:  # Reading overlaps the arithmetic, though not wholly.
                return math.hypot(max(reading, size * self._byte_s), computing)
            return reading * self._slower + computing

        seconds = [0.0] * len(program.operations)
        for at, (cache, most) in cache_readings(program):
            op = program.operations[at]
            assert isinstance(op, Attend | AttendSparse | Choose)
            seen = min(length, cache.window or length, most or length)
            size = position_bytes(self._plan.cache.format, cache)
            products = score_products(op.heads, cache) / (cache.stride or 1)
            seconds[at] += tokens * seen * token_s(size, products)
        for at, each in enumerate(program.operations):
            if isinstance(each, Recurrent):  # A state is read and written once in a step.
                values = each.state.parts * each.state.values
                seconds[at] += tokens * token_s(8 * values / tokens, _STATE_PRODUCTS * values)
        return seconds
