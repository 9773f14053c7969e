"""Loads the torch backend the way the engine does."""

import numpy as np
from msgspec.structs import replace

from numadeck.architectures.mapping import map_checkpoint
from numadeck.backends.backend import LoadRequest
from numadeck.backends.creation import create_backend
from numadeck.backends.solo import SoloSequence
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.hardware.devices import resolve_device
from numadeck.hardware.topology import read_topology
from numadeck.monitor import Monitor
from numadeck.planning.planner import build_plan
from numadeck.runtime.sequences import Extent
from numadeck.runtime.stepping import cache_for
from numadeck.settings import Settings
from tests.support.tiny_models import tiny_tokens

TOKENS = tiny_tokens(24)
PROMPT = 17


class Recorder(Monitor):
    def __init__(self):
        super().__init__()
        self.warnings, self.loaded, self.progressed = [], [], []

    def warn(self, message):
        self.warnings.append(message)

    def weight_loaded(self, name):
        self.loaded.append(name)

    def progress(self, stage, done, total, unit="bytes"):
        self.progressed.append((stage, done, total))


class Strict(Monitor):
    """A fallback must not pass for the thing under test."""

    def warn(self, message):
        raise AssertionError(message)


def request_for(model, section=None, formats=None, *, on_kernels=False, rooms=(), **choices):
    """`model` is a tiny model or a checkpoint. On the CPU, kernels are interpreted.

    With `rooms`, the device stands in for several, each with so many bytes free.
    """
    defaults = {"backend": "torch", "device": "cpu", "threads": 1, "context": 64}
    settings = Settings(**defaults | choices)
    checkpoint = model if hasattr(model, "fetch") else open_checkpoint(str(model.path), Monitor())
    checkpoint.fetch(Monitor())
    program = map_checkpoint(checkpoint, settings.task).program
    program = program.section(*section) if section else program
    device = replace(resolve_device(settings), has_kernels=on_kernels)
    if rooms:
        first, *others = (replace(device, free_bytes=room) for room in rooms)
        device = replace(first, others=tuple(others))
    plan = build_plan(checkpoint, program, settings, read_topology(), device, formats)
    return LoadRequest(checkpoint, program, plan, settings)


def load(model, monitor=None, **choices):
    return create_backend(request_for(model, **choices), monitor or Strict())


def logits_of(backend, tokens=TOKENS, prompt=PROMPT, monitor=None):
    """Every position's logits: the prompt at once, then token by token."""
    sequence, monitor = SoloSequence(backend), monitor or Strict()
    rows = [sequence.forward(tokens[:prompt], logits_at=range(prompt), monitor=monitor)]
    rows += [sequence.forward([token], monitor=monitor) for token in tokens[prompt:]]
    return np.concatenate([row.logits for row in rows])


def interleaved_logits(backend, texts, sizes):
    """Each text's logits at every position, from steps in which text i gives `sizes[i]` tokens."""
    cache, rows = cache_for(backend), [[] for _ in texts]
    extents = [Extent(len(text), len(text)) for text in texts]
    sequences = [cache.open(cache.find([], 0, extent), extent) for extent in extents]
    while due := [at for at, text in enumerate(texts) if len(sequences[at].tokens) < len(text)]:
        inputs = {at: texts[at][len(sequences[at].tokens) :][: sizes[at]] for at in due}
        for at, own in inputs.items():
            del own[cache.longest_step(sequences[at]) :]
            assert cache.reserve(sequences[at], len(own))
        spans = [
            cache.span(sequences[at], own, range(len(own)), False) for at, own in inputs.items()
        ]
        for at, output in zip(due, backend.run(spans, monitor=Strict()), strict=True):
            rows[at].append(output.logits)
            cache.advance(sequences[at], inputs[at], len(inputs[at]))
    return [np.concatenate(own) for own in rows]


def relative_error(values, expected):
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)
