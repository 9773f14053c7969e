"""How fast a plan would run, reckoned from a short measurement of the machine."""

import math

import msgspec

from numadeck.architectures.operations import Attend, Embed, PagedCache
from numadeck.architectures.program import Program
from numadeck.architectures.sparse import AttendSparse, Choose
from numadeck.formats import FORMATS, KvFormat
from numadeck.planning import footprint
from numadeck.planning.ceiling import Bandwidth, decode_ceiling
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


class SpeedEstimate(msgspec.Struct, frozen=True):
    """Tokens a second for one user, without drafting. Never to be shown as a measurement."""

    decode_tps: float
    prefill_tps: float


def score_products(heads: int, cache: PagedCache) -> int:
    """What attending to one position takes."""
    return heads * (cache.key_width + (cache.value_width or cache.key_width) + _SOFTMAX)


def position_bytes(format: KvFormat, cache: PagedCache) -> float:
    return cache.kv_heads * footprint.cache_tile_bytes(format, cache) / PAGE


def read_limit(plan: LoadPlan, traffic: Traffic, speeds: MachineSpeeds | None) -> float | None:
    """Bytes a second that the plan's nodes and placement allow."""
    ceiling = speeds and speeds.bandwidth and decode_ceiling(plan, traffic, speeds.bandwidth)
    return ceiling.bytes_per_second if ceiling else None


def estimate_speed(
    plan: LoadPlan, program: Program, speeds: MachineSpeeds, limit: float | None, depth: int = 0
) -> SpeedEstimate:
    costs = _Costs(plan, program, speeds, limit)
    chunk = min(PROMPT, plan.batch)
    return SpeedEstimate(
        1 / costs.step(1, depth + REPLY // 2), chunk / costs.step(chunk, depth + PROMPT // 2)
    )


class _Costs:
    def __init__(
        self, plan: LoadPlan, program: Program, speeds: MachineSpeeds, limit: float | None
    ) -> None:
        self._plan, self._program, self._speeds = plan, program, speeds
        self._byte_s = 1 / limit if limit else 0.0
        # Threads beyond the default share cores, and add little.
        threads = min(sum(len(shard.cpus) for shard in plan.shards), speeds.threads)
        self._threads = threads if plan.device == "cpu" else speeds.threads
        self._slower = speeds.threads / self._threads

    def step(self, tokens: int, length: int) -> float:
        program, speeds = self._program, self._speeds
        operations = len(program.operations) + _ROUTING_OPERATIONS * len(program.routings)
        fixed = speeds.step_s + operations * speeds.operation_s
        return fixed + self._matrices(tokens) + self._attention(tokens, length)

    def _matrices(self, tokens: int) -> float:
        program, speeds = self._program, self._speeds
        shares = {
            each: op.routing.top_k / op.count for op in program.routings for each in op.stacks
        }
        head = program.head.linear.weight if program.head else None
        tables = {op.table for op in program.prologue if isinstance(op, Embed)}
        seconds = 0.0
        for weight, planned in zip(program.weights, self._plan.weights, strict=True):
            if weight.is_vector or (weight in tables and weight is not head):
                continue
            speed, share = speeds.formats[planned.format], shares.get(weight, 1.0)
            count = 1 if weight is head else tokens
            read = 1 - (1 - share) ** count
            first_s = max(
                speed.decode_s,
                speed.lone_decode_s * speeds.shards / self._threads * (self._slower > 1),
                FORMATS[planned.format].bits_per_weight / 8 * self._byte_s,
            )
            further_s = max(count * share - read, 0) * speed.prefill_s * self._slower
            seconds += weight.parameters * (read * first_s + further_s)
        return seconds

    def _attention(self, tokens: int, length: int) -> float:
        program, is_decode = self._program, tokens == 1
        speed = self._speeds.decode_attention if is_decode else self._speeds.prefill_attention

        def token_s(size: float, products: float) -> float:
            reading, computing = size * speed.byte_s, products * speed.product_s * self._slower
            if is_decode:  # Reading overlaps the arithmetic, though not wholly.
                return math.hypot(max(reading, size * self._byte_s), computing)
            return reading * self._slower + computing

        seconds = 0.0
        for at, (cache, most) in cache_readings(program):
            op = program.operations[at]
            assert isinstance(op, Attend | AttendSparse | Choose)
            seen = min(length, cache.window or length, most or length)
            size = position_bytes(self._plan.cache.format, cache)
            seconds += seen * token_s(size, score_products(op.heads, cache) / (cache.stride or 1))
        values = sum(op.state.parts * op.state.values for op in program.recurrences)
        # A state is read and written once in a step.
        return tokens * (seconds + token_s(8 * values / tokens, _STATE_PRODUCTS * values))
