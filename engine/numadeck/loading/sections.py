"""Runs a model one layer at a time, so that it never has to fit in memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
from msgspec import structs

from numadeck.architectures.program import Program
from numadeck.architectures.weights import Weight
from numadeck.arrays import Floats, TokenIds
from numadeck.backends.backend import Backend, LoadRequest
from numadeck.backends.creation import create_backend
from numadeck.backends.solo import SoloSequence
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.errors import PromptError
from numadeck.formats import Format, Quant
from numadeck.hardware.devices import resolve_device
from numadeck.hardware.topology import read_topology
from numadeck.monitor import Monitor, Quiet
from numadeck.planning.plan import LoadPlan
from numadeck.planning.planner import build_plan
from numadeck.settings import Settings
from numadeck.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from numadeck.backends.native.backend import NativeBackend

WINDOW = 512  # Tokens that are read together, from an empty cache.
_CHARACTERS_PER_TOKEN = 32  # Far above any real text, so that no more is tokenized than needed.


@dataclass(frozen=True, slots=True)
class States:
    """Some windows of a text, between two sections."""

    tokens: Sequence[TokenIds]
    hidden: Sequence[Floats] = ()  # Empty before the embedding.

    def drift_from(self, exact: "States", program: Program) -> float:
        """`squared_drift` of the residual stream."""
        width = program.buffers[program.carried[0]]
        return squared_drift(*([each[:, :width] for each in own.hidden] for own in (self, exact)))


def cut_windows(tokenizer: Tokenizer, text: str, most: int, context: int) -> list[TokenIds]:
    """The first `most` tokens of a text. Each window starts as a prompt does."""
    tokens = tokenizer.encode(text[: most * _CHARACTERS_PER_TOKEN], add_special=False)[:most]
    prefix = tokenizer.prefix_ids
    room = max(1, min(WINDOW, context) - len(prefix))
    windows = [[*prefix, *tokens[start : start + room]] for start in range(0, len(tokens), room)]
    if not (usable := [np.array(each, np.int32) for each in windows if len(each) > 1]):
        raise PromptError("The text is too short: no token follows another.", "Give more text.")
    return usable


def cut_sections(program: Program) -> tuple[Program, list[Program], Program]:
    """The embedding, each layer alone or with those that borrow from it, and the ending."""
    count = len(program.layers)
    bounds = pairwise([*program.cuts(), count])
    layers = [program.section(start, stop, is_bare=True) for start, stop in bounds]
    return program.section(0, 0), layers, program.section(count, count)


@dataclass(frozen=True)
class SectionLoader:
    """Loads parts of one fetched model, in these formats where they are named."""

    checkpoint: Checkpoint
    settings: Settings
    formats: Mapping[str, Format] = field(default_factory=dict)
    importance: Mapping[str, Floats] = field(default_factory=dict)
    rounded: Mapping[str, Path] = field(default_factory=dict)
    native: frozenset[str] = frozenset()  # The weights that a divided plan leaves to the host.

    @classmethod
    def following(cls, checkpoint: Checkpoint, settings: Settings, plan: LoadPlan) -> Self:
        """Computes what the whole `plan` would."""
        own = structs.replace(settings, kv=plan.cache.format, compile="off")
        formats = {each.name: each.format for each in plan.weights}
        if not (plan := plan.own).parts:
            return cls(checkpoint, own, formats)
        native = frozenset(each.name for each in plan.parts[0].weights if plan.placed_part)
        return cls(checkpoint, structs.replace(own, device=plan.device), formats, native=native)

    @classmethod
    def on_cpu(cls, checkpoint: Checkpoint, settings: Settings, quant: Quant) -> Self:
        """Native, with the threads of `settings` and nothing else of them."""
        own = Settings(
            device="cpu",
            backend="native",
            dtype="fp32",
            isa=settings.isa,
            quant=quant,
            kv="fp32",
            threads=settings.threads,
            nodes=settings.nodes,
            cpus=settings.cpus,
        )
        return cls(checkpoint, own)

    @contextmanager
    def load(self, section: Program, states: States, monitor: Monitor) -> Iterator[Backend]:
        """The section, with room for the longest of `states`."""
        names = {weight.name for weight in section.weights if not weight.is_vector}
        formats = {name: self.formats[name] for name in names & self.formats.keys()}
        away = self.native.intersection(names)
        settings = structs.replace(
            self.settings,
            context=max(map(len, states.tokens)),
            cache_tokens=None,
            parallel=1,
            cpu_experts="all" if away and section.routings else 0,
            device_layers=0 if away == names else "all",
        )
        device = resolve_device(settings)
        plan = build_plan(self.checkpoint, section, settings, read_topology(), device, formats)
        request = LoadRequest(
            self.checkpoint, section, plan, settings, self.importance, self.rounded
        )
        backend = create_backend(request, Quiet(monitor))
        try:
            yield backend
        finally:
            backend.close()

    def advance(self, section: Program, states: States, monitor: Monitor) -> States:
        """The hidden states after a section."""
        with self.load(section, states, monitor) as backend:
            return run_section(backend, states, monitor)

    def observe(
        self, section: Program, states: States, monitor: Monitor
    ) -> tuple[States, dict[str, Floats]]:
        """The same, with the mean square of each matrix's inputs. A stack's are pooled."""
        weights = [w for w in section.weights if not w.is_vector and w.role != "router"]
        squares = {weight: np.zeros(weight.columns) for weight in weights}
        counts, hidden = dict.fromkeys(weights, 0), list[Floats]()
        with self.watch(section, weights, states, monitor) as backend:
            for at, tokens in enumerate(states.tokens):
                # A head is the largest matrix by far, and a share of the tokens shows its inputs.
                window = States([tokens], states.hidden[at : at + 1])
                hidden += run_section(backend, window, monitor, logits_every=8).hidden
                for weight in weights:
                    for item in range(weight.count):
                        rows = backend.take_observed(weight.name, item)
                        squares[weight] += np.square(rows).sum(0, np.float64)
                        counts[weight] += len(rows)
        means = {w.name: (squares[w] / n).astype(np.float32) for w, n in counts.items() if n}
        return States(states.tokens, hidden), means

    @contextmanager
    def watch(
        self, section: Program, weights: Sequence[Weight], states: States, monitor: Monitor
    ) -> Iterator["NativeBackend"]:
        """The section, keeping the inputs of these matrices. Only for `on_cpu`."""
        from numadeck.backends.native.backend import NativeBackend

        with self.load(section, states, monitor) as backend:
            assert isinstance(backend, NativeBackend)
            for weight in weights:
                backend.observe(weight.name)
            yield backend


def run_section(
    backend: Backend, states: States, monitor: Monitor, logits_every: int = 0
) -> States:
    results = []
    for at, tokens in enumerate(states.tokens):
        output = SoloSequence(backend).forward(
            states.hidden[at] if states.hidden else tokens,
            logits_at=range(0, len(tokens), logits_every) if logits_every else (),
            hidden=True,
            monitor=Quiet(monitor),
            tokens=tokens,
        )
        assert output.hidden is not None
        results.append(output.hidden)
    return States(states.tokens, results)


def squared_drift(states: Sequence[Floats], exact: Sequence[Floats]) -> float:
    """The mean over tokens of |state - exact|² / |exact|².

    Each token counts alike: a first token's state can be hundreds of times the others'.
    """
    ratios = []
    for own, other in zip(states, exact, strict=True):
        error, size = (np.square(each, dtype=np.float64).sum(1) for each in (own - other, other))
        ratios.append(error / np.maximum(size, 1e-30))
    return float(np.concatenate(ratios).mean())
