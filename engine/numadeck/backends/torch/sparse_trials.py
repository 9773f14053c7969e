"""What the comparison at load needs for sparse attention, whose operations read a long past."""

import numpy as np
import torch
from torch import Tensor

from numadeck.architectures import recurrent
from numadeck.architectures import sparse as spec
from numadeck.backends.batch import Span
from numadeck.backends.torch.assembly import Loaded
from numadeck.backends.torch.operations import Values
from numadeck.backends.torch.recurrence import Average
from numadeck.backends.torch.sparse import AttendSparse, Choose, Remember


def depth(loaded: Loaded) -> int:
    """A length at which runs end, and lists and windows leave out half of what there is."""
    match loaded.op, loaded.plain[0]:
        case recurrent.Average(size=size), _:
            return 2 * size
        case _, Remember(stride=stride):
            return 2 * stride
        case spec.Choose() as op, Choose(memory=memory):
            return 2 * op.count * (op.block or 1) * memory.stride
        case spec.AttendSparse(recalls=recalls), AttendSparse(memories=memories):
            return 2 * max(
                _length(loaded, recall) * recall.group * memory.stride
                or memory.window
                or memory.stride
                for recall, memory in zip(recalls, memories, strict=True)
            )
    return 0


def made_up_past(loaded: Loaded, span: Span, device: torch.device, dtype: torch.dtype) -> Values:
    """Fills what other operations and steps would have left, and returns any lists of entries."""
    random, lists = np.random.default_rng(span.position), {}

    def normal(*shape: int) -> Tensor:
        return torch.from_numpy(random.standard_normal(shape, np.float32)).to(device, dtype)

    def fill(memory: Remember) -> None:
        entries, cache = memory.seen(span), memory.cache
        shape = len(entries), cache.kv_heads
        cached = normal(*shape, cache.value_width) if cache.value_width else None
        memory.write(span, entries, normal(*shape, cache.key_width), cached)

    match loaded.op, loaded.plain[0]:
        case _, Average(slots=slots) if span.position:
            slots.all[span.read_slot] = normal(*slots.all.shape[1:])
        case _, Choose(memory=memory):
            fill(memory)
        case spec.AttendSparse(recalls=recalls), AttendSparse(memories=memories):
            for recall, memory in zip(recalls, memories, strict=True):
                fill(memory)
                if recall.chosen:
                    rows, length = len(span.inputs), _length(loaded, recall)
                    items = (span.position + rows) // (memory.stride * recall.group) + 1
                    ranks = random.random((rows, recall.lists, max(items, length)))
                    own = ranks.argsort()[..., :length].reshape(rows, -1)
                    own[own >= items] = -1
                    lists[recall.chosen] = torch.from_numpy(own).to(device)
    return lists


def telling_rows(loaded: Loaded, span: Span) -> slice:
    """Of an average, only the rows that end a run mean anything."""
    size = loaded.op.size if isinstance(loaded.op, recurrent.Average) else 1
    return slice(-(span.position + 1) % size, None, size)


def choice_error(op: spec.Choose, fast: Tensor, plain: Tensor) -> float:
    """The largest share of a list that the other lacks. Rounding may settle one close call."""
    length = op.count + op.adds_tail
    ours, theirs = (each.reshape(-1, length).sort(1).values for each in (fast, plain))

    def lacking(items: Tensor, listed: Tensor) -> Tensor:
        nearest = listed.gather(1, torch.searchsorted(listed, items).clamp_max(length - 1))
        return (nearest != items).sum(1)

    most = int(torch.maximum(lacking(ours, theirs), lacking(theirs, ours)).max())
    return max(0, most - 1) / length


def _length(loaded: Loaded, recall: spec.Recall) -> int:
    return loaded.widths[recall.chosen] // recall.lists if recall.chosen else 0
