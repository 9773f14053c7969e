"""Maps a draft head's checkpoint, for one target model."""

from dataclasses import dataclass

from numadeck.architectures.config import Config
from numadeck.architectures.draft_heads.medusa import Medusa
from numadeck.architectures.draft_heads.mlp_speculator import Speculator
from numadeck.architectures.family import TRANSPOSED
from numadeck.architectures.ledger import Ledger
from numadeck.architectures.operations import HIDDEN
from numadeck.architectures.program import Program
from numadeck.architectures.registry import resolve_draft_head
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor


@dataclass(frozen=True, slots=True)
class MappedDraftHead:
    network: Medusa | Speculator
    program: Program  # Holds the network's matrices as loose weights.


def map_draft_head(
    checkpoint: Checkpoint, hidden: int, vocabulary: int, monitor: Monitor
) -> MappedDraftHead | None:
    """The sizes are the target's. None when the checkpoint is no draft head."""
    config = Config(checkpoint.config)
    family = resolve_draft_head(config)
    if family is None:
        return None
    own_hidden = config.optional_size("emb_dim", "hidden_size") or hidden
    own_vocabulary = config.optional_size("vocab_size") or vocabulary
    if (own_hidden, own_vocabulary) != (hidden, vocabulary):
        raise CheckpointError(
            f"{checkpoint.name} drafts for a model of width {own_hidden:,} with "
            f"{own_vocabulary:,} tokens, not {hidden:,} with {vocabulary:,}.",
            "Choose the draft head that was trained for this model.",
        )
    ledger = Ledger(checkpoint.tensors, checkpoint.ignorable)
    network = family.describe(config, hidden, vocabulary, ledger)
    ledger.settle(checkpoint.name, family.architecture, monitor)
    program = Program(hidden, {HIDDEN: hidden}, loose_weights=network.matrices, layout=TRANSPOSED)
    return MappedDraftHead(network, program)
