"""A draft model or head, read as far as its headers."""

from dataclasses import dataclass

from numadeck.architectures.draft_heads.mapping import MappedDraftHead, map_draft_head
from numadeck.architectures.mapping import MappedModel, map_checkpoint
from numadeck.architectures.prediction import Prediction, map_prediction
from numadeck.architectures.program import Program
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.errors import SettingsError
from numadeck.monitor import Monitor, WarningCollector
from numadeck.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Draft:
    checkpoint: Checkpoint
    program: Program
    head: MappedDraftHead | None = None
    warnings: tuple[str, ...] = ()
    prediction: Prediction | None = None

    @property
    def is_whole_model(self) -> bool:
        return not (self.head or self.prediction)


def own_draft(checkpoint: Checkpoint, mapped: MappedModel) -> Draft:
    if not mapped.summary.has_mtp:
        raise SettingsError(
            f"{checkpoint.name} has no MTP layer that numadeck can run.",
            "Draft with 'lookup' or a smaller model, or choose a file that keeps the layer.",
            setting="draft",
        )
    prediction = map_prediction(mapped.spec, mapped.stored, checkpoint.name, mapped.summary.family)
    return Draft(checkpoint, prediction.program, prediction=prediction)


def open_draft(address: str, target: Program, monitor: Monitor) -> Draft:
    checkpoint, collector = open_checkpoint(address, monitor), WarningCollector()
    head = map_draft_head(checkpoint, target.hidden_size, target.vocabulary or 0, collector)
    program = (head or map_checkpoint(checkpoint, "generate", collector)).program
    return Draft(checkpoint, program, head, tuple(collector.warnings))


def require_same_tokens(
    draft: Draft, target: Program, target_tokenizer: Tokenizer | None, monitor: Monitor
) -> None:
    """Refuse a draft model whose ids mean other text. Needs the weights of neither model."""
    tokenizer = draft.checkpoint.load_text(monitor).tokenizer
    if tokenizer and target_tokenizer:
        is_same = _spell_alike(tokenizer, target_tokenizer)
    else:
        is_same = draft.program.vocabulary == target.vocabulary
    if not is_same:
        raise SettingsError(
            f"{draft.checkpoint.name} cannot draft for this model: their tokenizers differ.",
            "Choose a smaller model of the same series, or 'lookup'.",
            setting="draft",
        )


def _spell_alike(first: Tokenizer, second: Tokenizer) -> bool:
    """A base model and its chat version may differ in special tokens and still draft well."""
    ordinary = set(range(min(first.size, second.size))) - first.special_ids - second.special_ids
    return all(first.token_bytes(token) == second.token_bytes(token) for token in ordinary)
