"""What the registry knows about a family."""

from collections.abc import Callable
from dataclasses import dataclass

from numadeck.architectures.config import Config
from numadeck.architectures.draft_heads.medusa import Medusa
from numadeck.architectures.draft_heads.mlp_speculator import Speculator
from numadeck.architectures.gguf.form import Gguf
from numadeck.architectures.ledger import Ledger
from numadeck.architectures.spec import DecoderSpec
from numadeck.settings import Task, WeightLayout

TRANSPOSED_LAYERS = WeightLayout(transpose_layers=True, pad_4bit=True)
TRANSPOSED = WeightLayout(transpose_layers=True, transpose_head=True, pad_4bit=True)


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model, whose `text_config` describes a decoder."""

    stem: str  # What its architectures start with.
    model_type: str
    is_tied: bool = False  # Unless its config says otherwise.


@dataclass(frozen=True)
class Family:
    name: str
    model_type: str
    architectures: tuple[str, ...]  # Those for its usual task.
    describe: Callable[[Config], DecoderSpec]
    layout: WeightLayout = WeightLayout()
    other_stems: tuple[str, ...] = ()  # Besides `name`, what its other architectures start with.
    ships_code: bool = False  # Whether its ordinary checkpoints hold their model's code.
    other_types: tuple[str, ...] = ()  # Besides `model_type`.
    task: Task = "generate"
    wrappers: tuple[Wrapper, ...] = ()
    gguf: tuple[Gguf, ...] = ()


@dataclass(frozen=True)
class DraftFamily:
    architecture: str
    model_type: str
    own_key: str  # Identifies a config that names neither of the two.
    describe: Callable[[Config, int, int, Ledger], Medusa | Speculator]
