"""The layers with which a model guesses its own further tokens (MTP)."""

from collections.abc import Mapping
from dataclasses import dataclass

from numadeck.architectures.binding import Binder
from numadeck.architectures.blocks.scope import Scope, Workspace
from numadeck.architectures.layers import lower_layer
from numadeck.architectures.ledger import Ledger
from numadeck.architectures.lowering import base_of
from numadeck.architectures.operations import HIDDEN, Norm, Normalize, Project
from numadeck.architectures.program import Program
from numadeck.architectures.spec import DecoderSpec
from numadeck.checkpoints.checkpoint import TensorInfo
from numadeck.monitor import Monitor

_JOINED = "joined"


@dataclass(frozen=True)
class Prediction:
    """The program reads a token's normed embedding beside the normed state that predicted it.

    The model's own head turns its result into the logits of the token after that.
    """

    program: Program
    token_norm: Norm
    state_norm: Norm


def has_prediction(spec: DecoderSpec, ledger: Ledger) -> bool:
    return any(binder.has("joining") for binder in _binders(spec, ledger))


def map_prediction(
    spec: DecoderSpec, stored: Mapping[str, TensorInfo], model: str, family: str
) -> Prediction:
    ledger, hidden = Ledger(stored, stored), spec.hidden_size
    assert spec.prediction is not None
    binders, workspace = _binders(spec, ledger), Workspace({HIDDEN: hidden, _JOINED: 2 * hidden})

    def holder(part: str) -> Scope:
        """Families differ in which of the layers holds these parts, if any does."""
        binder = next((each for each in binders if each.has(part)), binders[0])
        return Scope(spec, binder, workspace)

    joining = holder("joining").binder.linear("joining", hidden, 2 * hidden)
    layers = tuple(
        lower_layer(Scope(spec, binder, workspace), layer)
        for binder, layer in zip(binders, spec.prediction.layers, strict=False)
    )
    last, first, second = (holder(p).norm(p) for p in ("guess_norm", "token_norm", "state_in_norm"))
    ledger.settle(model, family, Monitor())
    program = Program(
        hidden,
        workspace.buffers,
        (Project(_JOINED, ((HIDDEN, joining),)),),
        layers,
        (Normalize(HIDDEN, HIDDEN, last),),
        ropes=tuple(workspace.ropes),
        max_context=spec.max_context,
        inputs=(_JOINED,),
    )
    return Prediction(program, first, second)


def _binders(spec: DecoderSpec, ledger: Ledger) -> list[Binder]:
    """One for each of the layers, and then one for what lies outside them."""
    if (prediction := spec.prediction) is None:
        return []
    first, base = 0 if prediction.base else len(spec.layers), base_of(spec, ledger)
    numbers = (*range(first, first + len(prediction.layers)), None)
    return [Binder(ledger, spec.names, prediction.base or base, number) for number in numbers]
