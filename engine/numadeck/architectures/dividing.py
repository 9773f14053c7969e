"""Cuts a program into parts for several executors, and finds the buffers that cross."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from numadeck.architectures import operations as ops
from numadeck.architectures.operations import HIDDEN, RouteExperts
from numadeck.architectures.program import Leg, Operation, Program, parts_in

EXPERT_INPUT, EXPERT_LOGITS, EXPERT_OUTPUT = "experts.input", "experts.logits", "experts.output"


@dataclass(frozen=True)
class Part:
    program: Program
    places: tuple[int, ...]  # Of each of its operations, in the whole program.


@dataclass(frozen=True, slots=True)
class Visit:
    part: int
    leg: int
    # Experts that have left their layer's part, which may borrow them back for a long prompt.
    home: int | None = None


@dataclass(frozen=True)
class Divided:
    parts: tuple[Part, ...]  # The last has the head.
    visits: tuple[Visit, ...]  # In the order in which they begin.


@dataclass(frozen=True, slots=True)
class _Placed:
    op: Operation
    place: int
    part: int
    home: int | None = None
    is_beside: bool = False  # It runs while experts are computed elsewhere.


def divide(program: Program, owners: Sequence[int], count: int) -> Divided:
    """`owners` has the part of each operation. Only experts may leave their layer's part."""
    buffers = dict(program.buffers)
    placed = list(_placed(program, owners, buffers))
    runs = [list(run) for _, run in groupby(placed, lambda e: (e.part, e.home, e.is_beside))]
    parts = [run[0].part for run in runs]
    if parts[-1:] != [count - 1]:  # The head has a leg to itself.
        runs.append([])
        parts.append(count - 1)
    crossings = _crossings(program, runs, parts, buffers)

    legs: list[list[Leg]] = [[] for _ in range(count)]
    visits = []
    for run, part, (arrivals, departures) in zip(runs, parts, crossings, strict=True):
        start = legs[part][-1].stop if legs[part] else 0
        visits.append(Visit(part, len(legs[part]), run[0].home if run else None))
        legs[part].append(Leg(start, start + len(run), tuple(arrivals), tuple(departures)))
    whole = replace(program, buffers=buffers)
    own = ([each for each in placed if each.part == part] for part in range(count))
    return Divided(
        tuple(_part(whole, each, legs[at], at == count - 1) for at, each in enumerate(own)),
        tuple(visits),
    )


def layer_places(program: Program) -> list[int]:
    """For each operation, its layer: -1 in the prologue, and their count in the epilogue."""
    groups = (program.prologue, *program.layers, program.epilogue)
    return [layer for layer, group in enumerate(groups, -1) for _ in group]


def _placed(program: Program, owners: Sequence[int], buffers: dict[str, int]) -> Iterator[_Placed]:
    operations, layers = program.operations, layer_places(program)
    homes = {
        layer: owner
        for op, layer, owner in zip(operations, layers, owners, strict=True)
        if not isinstance(op, RouteExperts)
    }
    taken = -1
    for at, (op, owner) in enumerate(zip(operations, owners, strict=True)):
        if at == taken:
            continue
        home = homes.get(layers[at], owner)
        if not isinstance(op, RouteExperts) or home == owner:
            yield _Placed(op, at, owner)
            continue
        before, op = _routed_at_home(op, buffers)
        yield from (_Placed(each, at, home) for each in before)
        target, adds = op.target, op.accumulate
        shared = operations[at + 1] if at + 1 < len(operations) else None
        if (
            isinstance(shared, ops.FeedForward)
            and shared.accumulate
            and shared.target == target != shared.source
        ):
            yield _Placed(replace(shared, accumulate=adds), at + 1, home, is_beside=True)
            taken, adds = at + 1, True
        output = _buffer(buffers, EXPERT_OUTPUT, buffers[target])
        yield _Placed(replace(op, target=output, accumulate=False), at, owner, home)
        yield _Placed(ops.Multiply(target, output, accumulate=adds), at, home)


def _routed_at_home(
    op: RouteExperts, buffers: dict[str, int]
) -> tuple[list[Operation], RouteExperts]:
    """The norm and the router stay with their layer, so that the experts' part reads less."""
    before: list[Operation] = []
    if op.norm:
        normed = _buffer(buffers, EXPERT_INPUT, buffers[op.source])
        before.append(ops.Normalize(op.source, normed, op.norm))
        op = replace(op, source=normed, norm=None)
    if not isinstance(op.router, str):
        logits = _buffer(buffers, EXPERT_LOGITS, op.count)
        before.append(ops.Project(op.source, ((logits, op.router),)))
        op = replace(op, router=logits)
    return before, op


def _buffer(buffers: dict[str, int], kind: str, width: int) -> str:
    buffers[name := f"{kind}.{width}"] = width
    return name


def _crossings(
    program: Program, runs: list[list[_Placed]], parts: list[int], buffers: dict[str, int]
) -> list[tuple[dict[str, None], dict[str, None]]]:
    """By run, what arrives and what departs. A buffer departs from the run that last wrote it."""
    crossings: list[tuple[dict[str, None], dict[str, None]]] = [({}, {}) for _ in runs]
    writers: dict[str, int | None] = dict.fromkeys(program.given)  # The host gives these.
    holders: dict[str, set[int]] = {name: set() for name in writers}

    def read(name: str, at: int) -> None:
        if name in writers and parts[at] not in holders[name]:
            holders[name].add(parts[at])
            crossings[at][0][name] = None
            if (writer := writers[name]) is not None:
                crossings[writer][1][name] = None

    for at, run in enumerate(runs):
        for each in run:
            reads, writes = _uses(each.op, buffers)
            for name in reads:
                read(name, at)
            for name in writes:
                writers[name], holders[name] = at, {parts[at]}
    for name in program.outputs:
        read(name, len(runs) - 1)
    return crossings


def _uses(op: Operation, buffers: dict[str, int]) -> tuple[list[str], list[str]]:
    """The buffers that it reads, and those that it writes."""
    if isinstance(op, ops.Project):
        targets = [target for target, _ in op.outputs]
    else:
        targets = [each for name in ("target", "openings") if (each := getattr(op, name, None))]
    named = Counter(name for name in parts_in(op, str) if name in buffers)
    if not getattr(op, "accumulate", False):
        named.subtract(targets)
    if isinstance(op, ops.MixStreams) and op.openings:
        targets.append(op.streams)
    return list(+named), targets


def _part(whole: Program, own: list[_Placed], legs: list[Leg], is_last: bool) -> Part:
    layers = layer_places(whole)
    groups = {
        layer: tuple(each.op for each in group)
        for layer, group in groupby(own, lambda each: layers[each.place])
    }
    outputs = whole.outputs if is_last else ()
    named = {HIDDEN, *outputs, *parts_in(tuple(groups.values()), str)}
    program = replace(
        whole,
        buffers={name: width for name, width in whole.buffers.items() if name in named},
        prologue=groups.pop(-1, ()),
        epilogue=groups.pop(len(whole.layers), ()),
        layers=tuple(groups.values()),
        head=whole.head if is_last else None,
        loose_weights=whole.loose_weights if is_last else (),
        lookups=(),
        inputs=(),
        outputs=outputs,
        legs=tuple(legs),
    )
    return Part(program, tuple(each.place for each in own))
