"""The load plan: what the fit display draws and the loader executes."""

import msgspec

from numadeck.formats import Dtype, Format, KvFormat
from numadeck.hardware.abilities import ABILITIES, TOGETHER, Abilities
from numadeck.settings import BackendName, Role, Store

PAGE = 128  # Positions. Attention works in tiles of this size, so paging changes no result.


class Shard(msgspec.Struct, frozen=True):
    """A group of threads with memory of its own. An accelerator is one shard."""

    node: int
    memory_node: int  # The nearest node with memory.
    cpus: tuple[int, ...]  # One thread for each entry; a CPU may repeat.


class WeightPlan(msgspec.Struct, frozen=True):
    """One weight. Vectors are always fp32 and mirrored."""

    name: str
    role: Role
    layer: int | None
    format: Format
    source_encoding: str
    store: Store
    # Shard i computes rows [row_bounds[i], row_bounds[i + 1]) of each matrix, whatever the store
    # method. Inner bounds are multiples of `footprint.ROW_TILE`, or equal to the row count.
    row_bounds: tuple[int, ...]
    shard_bytes: tuple[int, ...]


class PoolPlan(msgspec.Struct, frozen=True):
    """The pages of one kind of cache. A page holds `PAGE` positions of all its layers."""

    pages: int
    window: int | None
    # The shard that keeps KV head h of page p, in every layer, is owners[p * kv_heads + h].
    # A divided plan leaves this to its parts.
    owners: tuple[int, ...]

    def first_seen(self, position: int) -> int:
        """Which of a sequence's pages is the first that this position attends to."""
        return max(0, position + 1 - self.window) // PAGE if self.window else 0


class CachePlan(msgspec.Struct, frozen=True):
    """What all sequences share."""

    format: KvFormat
    context: int  # The longest sequence.
    tokens: int  # Of all sequences together.
    parallel: int  # The most sequences in one step.
    pools: tuple[PoolPlan, ...]  # In the order of `Program.caches`.
    shard_bytes: tuple[int, ...]
    slots: int = 0  # Copies of the recurrent state, for a program that has any.


class Segment(msgspec.Struct, frozen=True):
    """Operations that follow one another on one executor and device.

    The last segment also has the head and the loose weights. Segments on the same executor and
    device name the same shards, and so share their threads and scratch.
    """

    start: int  # It runs `Program.operations[start:stop]`.
    stop: int
    backend: BackendName
    device: str  # As torch spells it: "cpu", "cuda:0".
    dtype: Dtype
    shards: tuple[int, ...]  # Places in `LoadPlan.shards`.
    host: str = ""  # Another machine, if it runs there.


class Share(msgspec.Struct, frozen=True):
    """What one machine runs of a model that is spread over several."""

    host: str  # Empty for the engine's own machine.
    start: int  # It runs `Program.section(start, stop)`.
    stop: int
    plan: "LoadPlan"  # As that machine sees it.
    read_limit: float | None = None  # Bytes a second that its nodes allow, as they were measured.


class LoadPlan(msgspec.Struct, frozen=True):
    """Every size is by shard, so a segment's memory is that of its shards.

    A divided plan is the sum of its `parts`: their shards end to end, and their bytes.
    """

    segments: tuple[Segment, ...]  # In order, covering the whole program.
    batch: int  # The most tokens in one step.
    shards: tuple[Shard, ...]
    weights: tuple[WeightPlan, ...]  # In the order of `Program.weights`.
    cache: CachePlan
    scratch_bytes: tuple[int, ...]
    # The plan of each executor and device. This machine's come first, led by any native one.
    parts: tuple["LoadPlan", ...] = ()
    has_kernels: bool = False  # Whether its weights are stored for the Triton kernels.
    stream_bytes: int = 0  # Of its scratch, the room for experts that visit during long prompts.
    shares: tuple[Share, ...] = ()  # In the order of their layers, so this machine's is last.

    @property
    def own(self) -> "LoadPlan":
        """What this machine runs."""
        return self.shares[-1].plan if self.shares else self

    @property
    def host(self) -> str:
        """Of a part."""
        return self.segments[-1].host

    @property
    def threads(self) -> tuple[int, ...]:
        """Of each shard."""
        return tuple(len(shard.cpus) for shard in self.shards)

    @property
    def cpus(self) -> tuple[int, ...]:
        return tuple(cpu for shard in self.shards for cpu in shard.cpus)

    @property
    def each_part(self) -> tuple["LoadPlan", ...]:
        return self.parts or (self,)

    @property
    def placed_part(self) -> "LoadPlan | None":
        """The one whose shards are bound to nodes. They have the same places in the whole."""
        first = self.each_part[0]
        return first if first.abilities.places_memory and not first.host else None

    @property
    def is_provable(self) -> bool:
        """Whether any machine's kernel can say where its pages are."""
        return any(part.abilities.places_memory for part in self.each_part)

    @property
    def backend(self) -> BackendName:
        """Like the next two, of the part that has the head."""
        return self.segments[-1].backend

    @property
    def device(self) -> str:
        return self.segments[-1].device

    @property
    def dtype(self) -> Dtype:
        return self.segments[-1].dtype

    @property
    def label(self) -> str:
        """Where it runs, such as "CPU + cuda:0"."""
        if self.parts:
            return " + ".join(part.label for part in self.parts)
        if self.device != "cpu":
            return f"{self.host} {self.device}".strip()
        if self.abilities.places_memory:
            return self.host or "CPU"
        return f"{self.host} {self.backend}".strip()

    @property
    def abilities(self) -> Abilities:
        if self.shares:
            return self.own.abilities
        return TOGETHER if self.parts and self.placed_part else ABILITIES[self.backend]
