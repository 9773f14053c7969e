"""Loads the torch backend the way the engine does."""

import numpy as np

from numadeck.architectures.mapping import map_checkpoint
from numadeck.backends.backend import LoadRequest
from numadeck.backends.solo import SoloSequence
from numadeck.backends.torch.backend import TorchBackend
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.hardware.devices import resolve_device
from numadeck.hardware.topology import read_topology
from numadeck.monitor import Monitor
from numadeck.planning.planner import build_plan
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


def request_for(model, section=None, formats=None, **choices):
    """`model` is a tiny model or a checkpoint."""
    defaults = {"backend": "torch", "device": "cpu", "threads": 1, "context": 64}
    settings = Settings(**defaults | choices)
    checkpoint = model if hasattr(model, "fetch") else open_checkpoint(str(model.path), Monitor())
    checkpoint.fetch(Monitor())
    program = map_checkpoint(checkpoint, settings.task).program
    program = program.section(*section) if section else program
    device = resolve_device(settings)
    plan = build_plan(checkpoint, program, settings, read_topology(), device, formats)
    return LoadRequest(checkpoint, program, plan, settings)


def load(model, monitor=None, **choices):
    return TorchBackend(request_for(model, **choices), monitor or Strict())


def logits_of(backend, tokens=TOKENS, prompt=PROMPT, monitor=None):
    """Every position's logits: the prompt at once, then token by token."""
    sequence, monitor = SoloSequence(backend), monitor or Strict()
    rows = [sequence.forward(tokens[:prompt], logits_at=range(prompt), monitor=monitor)]
    rows += [sequence.forward([token], monitor=monitor) for token in tokens[prompt:]]
    return np.concatenate([row.logits for row in rows])


def relative_error(values, expected):
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)
