"""Turns the `draft` setting into a drafter."""

from collections.abc import Callable

from numadeck.architectures.draft_heads.mapping import MappedDraftHead
from numadeck.architectures.draft_heads.medusa import Medusa
from numadeck.architectures.program import Program
from numadeck.backends.backend import Backend
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.loading.draft import Draft
from numadeck.runtime.drafting.heads import MedusaSource, SpeculatorSource
from numadeck.runtime.drafting.lookup import Lookup
from numadeck.runtime.drafting.own_layer import OwnLayer, Predictor
from numadeck.runtime.drafting.paced import PacedDrafter
from numadeck.runtime.drafting.small_model import SmallModel
from numadeck.runtime.drafting.source import DraftSource
from numadeck.runtime.stepping import Stepper
from numadeck.text.tokenizer import Tokenizer

LoadBackend = Callable[[Checkpoint, Program], Backend]


def load_drafter(
    draft: Draft | None,
    target: Backend,
    target_tokenizer: Tokenizer | None,
    load_backend: LoadBackend,
) -> PacedDrafter:
    """No `draft` means lookup. `load_backend` fetches and loads a program beside the target."""
    if draft is None:
        return PacedDrafter(Lookup(), target.program)
    checkpoint, program = draft.checkpoint, draft.program
    vocabulary = target.program.vocabulary or 0
    if prediction := draft.prediction:
        predictor = Predictor(prediction, checkpoint, load_backend(checkpoint, program), target)
        return PacedDrafter(OwnLayer(predictor), target.program)
    if head := draft.head:
        return PacedDrafter(_load_head(head, checkpoint, target, load_backend), target.program)

    # Rows beyond the tokenizer are padding, which the target never chooses.
    known = target_tokenizer.size if target_tokenizer else vocabulary
    shared = min(known, vocabulary, program.vocabulary or 0)
    stepper = Stepper(load_backend(checkpoint, program))
    return PacedDrafter(SmallModel(stepper, shared), target.program)


def _load_head(
    head: MappedDraftHead, checkpoint: Checkpoint, target: Backend, load_backend: LoadBackend
) -> DraftSource:
    own = load_backend(checkpoint, head.program)
    try:
        if isinstance(head.network, Medusa):
            return MedusaSource(head.network, checkpoint, own, target)
        return SpeculatorSource(head.network, checkpoint, own)
    except BaseException:
        own.close()
        raise
