"""A draft model or head, read as far as its headers."""

from dataclasses import dataclass

from numadeck.architectures.draft_heads.mapping import MappedDraftHead, map_draft_head
from numadeck.architectures.mapping import map_checkpoint
from numadeck.architectures.program import Program
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.monitor import Monitor, WarningCollector


@dataclass(frozen=True)
class Draft:
    checkpoint: Checkpoint
    program: Program
    head: MappedDraftHead | None  # None for a whole model.
    warnings: tuple[str, ...]


def open_draft(address: str, target: Program, monitor: Monitor) -> Draft:
    checkpoint, collector = open_checkpoint(address, monitor), WarningCollector()
    head = map_draft_head(checkpoint, target.hidden_size, target.vocabulary or 0, collector)
    program = (head or map_checkpoint(checkpoint, "generate", collector)).program
    return Draft(checkpoint, program, head, tuple(collector.warnings))
