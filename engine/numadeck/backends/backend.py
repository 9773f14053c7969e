"""What both executors of a program offer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from numadeck.architectures.program import Program
from numadeck.arrays import Floats, TokenIds
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.errors import ContextError, NumericError, PromptError
from numadeck.monitor import Monitor
from numadeck.planning.plan import LoadPlan
from numadeck.settings import CompileMode, Settings


@dataclass(frozen=True)
class LoadRequest:
    """Everything that a backend needs to load. The checkpoint has been fetched."""

    checkpoint: Checkpoint
    program: Program
    plan: LoadPlan
    settings: Settings
    # By weight name, each input's mean square: it weights the q4_0 scale search.
    importance: Mapping[str, Floats] = field(default_factory=dict)


class KvSequence:
    """One sequence of tokens and its KV cache."""

    def __init__(self) -> None:
        self.length = 0
        self.prompt_length = 0

    def rollback(self, length: int) -> None:
        """Forget every position from `length` on."""
        if not 0 <= length <= self.length:
            raise ValueError(f"cannot roll {self.length} positions back to {length}")
        self.length = length
        self.prompt_length = min(self.prompt_length, length)


@dataclass(frozen=True, slots=True)
class Step:
    """One batch of at most `plan.batch` positions, starting at the sequence's length."""

    inputs: TokenIds | Floats
    rope_angles: list[Floats]  # One for each of `Program.ropes`.
    logit_rows: TokenIds  # Indices into `inputs`, ascending.
    logits: Floats  # To fill: [len(logit_rows), head outputs], scaled but not soft-capped.
    hidden: Floats | None  # To fill: [len(inputs), hidden size].


@dataclass(frozen=True, slots=True)
class Output:
    logits: Floats  # [chosen positions, head outputs]
    hidden: Floats | None  # [inputs, hidden size], after the program's last operation.


class Backend(ABC):
    """A loaded program. Calls must not overlap."""

    isa = ""  # The instruction set of the native kernels, if they run.
    binding_problem: str | None = None  # Why memory is not bound to the plan's nodes.
    pinning_problem: str | None = None  # Why threads are not pinned to the plan's CPUs.
    compile_mode: CompileMode = "off"  # What really runs, after any fallback.
    compile_seconds = 0.0  # So far; no part of the load time or of any throughput.

    def __init__(self, request: LoadRequest) -> None:
        self.program = request.program
        self.plan = request.plan

    @property
    def fast_paths(self) -> tuple[str, ...]:
        """The names of the optional kernels in use."""
        return ()

    @abstractmethod
    def new_sequence(self) -> KvSequence:
        """An empty sequence with room for the plan's context."""

    @abstractmethod
    def multiply(self, weight: str, inputs: Floats) -> Floats:
        """[n, columns] inputs times a loaded matrix, by name, transposed: [n, rows]."""

    @abstractmethod
    def close(self) -> None:
        """Free the weights and threads. Closing twice is harmless."""

    @abstractmethod
    def _run(self, sequence: KvSequence, step: Step, monitor: Monitor) -> None:
        """Execute one step, leaving `sequence.length` to the caller."""

    def forward(
        self,
        sequence: KvSequence,
        inputs: Sequence[int] | TokenIds | Floats,
        *,
        logits_at: Sequence[int] = (-1,),
        hidden: bool = False,
        is_prompt: bool = False,
        monitor: Monitor | None = None,
    ) -> Output:
        """Append token ids to a sequence, or hidden states if the program has no prologue.

        `logits_at` holds ascending indices into `inputs`; negative ones count from the end.
        `is_prompt` marks the end of the inputs as the end of the prompt, which a first call
        always does. After a failure or a cancel, `sequence.length` counts the finished batches.
        """
        monitor = monitor or Monitor()
        values = self._checked(sequence, inputs)
        count, length = len(values), sequence.length + len(values)
        if is_prompt or sequence.length == 0:
            sequence.prompt_length = length
        head = self.program.head
        chosen = [at + count if at < 0 else at for at in logits_at] if head else []
        if chosen and (chosen != sorted(chosen) or chosen[0] < 0 or chosen[-1] >= count):
            raise ValueError(f"logits_at must ascend within the {count} inputs")
        rows = np.array(chosen, np.int32)
        logits = np.empty((len(rows), head.linear.weight.rows if head else 0), np.float32)
        states = np.empty((count, self.program.hidden_size), np.float32) if hidden else None

        for start in range(0, count, self.plan.batch):
            monitor.check()
            stop = min(start + self.plan.batch, count)
            first, last = rows.searchsorted((start, stop))
            span = sequence.length, sequence.length + stop - start
            step = Step(
                values[start:stop],
                [rope.angles(*span, length, sequence.prompt_length) for rope in self.program.ropes],
                rows[first:last] - start,
                logits[first:last],
                None if states is None else states[start:stop],
            )
            self._run(sequence, step, monitor)
            sequence.length = span[1]
            if count > self.plan.batch:
                monitor.progress("Reading the prompt", stop, count, "tokens")

        if head and not np.isfinite(logits).all():
            raise _not_finite(f"logits from {head.linear.weight.sources[0].tensor}")
        if states is not None and not np.isfinite(states).all():
            raise _not_finite("hidden states")
        if head and head.softcap:
            logits = np.tanh(logits / np.float32(head.softcap)) * np.float32(head.softcap)
        return Output(logits, states)

    def _checked(
        self, sequence: KvSequence, inputs: Sequence[int] | TokenIds | Floats
    ) -> TokenIds | Floats:
        values, context = np.asarray(inputs), self.plan.cache.context
        if values.size == 0:
            raise PromptError("The input has no tokens.", "Give at least one.")
        if sequence.length + len(values) > context:
            raise ContextError(
                f"{sequence.length + len(values):,} tokens exceed the context of {context:,}.",
                "Shorten the input or load the model with a larger context.",
            )
        vocabulary = self.program.vocabulary
        if vocabulary is None:
            return np.ascontiguousarray(values, np.float32)
        is_ids = values.ndim == 1 and values.dtype.kind in "iu"
        if not is_ids or values.min() < 0 or values.max() >= vocabulary:
            raise PromptError(
                f"Token ids must be a flat list of whole numbers from 0 to {vocabulary - 1}.",
                "Use this model's own tokenizer.",
            )
        return values.astype(np.int32)


def _not_finite(what: str) -> NumericError:
    return NumericError(
        f"The {what} are not finite.",
        "The weights may be damaged, or overflow this dtype; try bf16 or fp32.",
    )
