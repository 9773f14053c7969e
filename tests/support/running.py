"""Runs a checkpoint on a backend, with nothing in between."""

from contextlib import closing

import numpy as np

from numadeck.architectures.mapping import map_checkpoint
from numadeck.backends.backend import LoadRequest
from numadeck.backends.creation import create_backend
from numadeck.backends.solo import SoloSequence
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.hardware.devices import resolve_device
from numadeck.hardware.topology import read_topology
from numadeck.monitor import Monitor
from numadeck.planning.planner import build_plan
from numadeck.settings import Settings

# Keywords for `load_backend`.
ONE_SHARD = {"backend": "native", "nodes": (0,), "threads": 1}
TWO_SHARDS = {"backend": "native", "nodes": (0, 0), "threads": 2}
TORCH = {"backend": "torch", "threads": 1}
EXECUTORS = {"native": ONE_SHARD, "native-split": TWO_SHARDS, "torch": TORCH}


def load_program(checkpoint, program, **choices):
    settings = Settings(**{"device": "cpu", "quant": "fp32", "context": 128, **choices})
    plan = build_plan(checkpoint, program, settings, read_topology(), resolve_device(settings))
    checkpoint.fetch(Monitor())
    return create_backend(LoadRequest(checkpoint, program, plan, settings), Monitor())


def load_backend(model, **choices):
    """For a `with` block. In fp32 on the CPU unless `choices` say otherwise."""
    checkpoint = open_checkpoint(str(model), Monitor())
    program = map_checkpoint(checkpoint, choices.get("task", "auto")).program
    return closing(load_program(checkpoint, program, **choices))


def run_logits(model, tokens, prompt_length=None, **choices):
    """Logits at every position: a prompt in one call, and the other tokens one by one."""
    prompt_length = prompt_length or len(tokens)
    with load_backend(model, **choices) as backend:
        sequence = SoloSequence(backend)
        outputs = [sequence.forward(tokens[:prompt_length], logits_at=range(prompt_length))]
        outputs += [sequence.forward([token]) for token in tokens[prompt_length:]]
    return np.concatenate([output.logits for output in outputs])
