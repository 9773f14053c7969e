"""The layers with which a model guesses its own further tokens (MTP)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from numadeck.architectures.binding import Binder
from numadeck.architectures.blocks.scope import Scope, Workspace
from numadeck.architectures.blocks.streams import FINAL, STREAMS, read
from numadeck.architectures.layers import lower_layer
from numadeck.architectures.ledger import Ledger
from numadeck.architectures.lowering import base_of
from numadeck.architectures.operations import HIDDEN, Norm, Normalize
from numadeck.architectures.program import Program
from numadeck.architectures.spec import DecoderSpec
from numadeck.architectures.weights import Weight
from numadeck.checkpoints.checkpoint import TensorInfo
from numadeck.monitor import Monitor

_JOINED_APART = {"token_joining": 1, "state_joining": 1}


@dataclass(frozen=True)
class Prediction:
    """Each stream starts as `joining` of a token's normed embedding and the normed state that
    predicted it. The model's own head turns the result into the logits of the token after that."""

    program: Program
    token_norm: Norm
    state_norm: Norm
    joining: tuple[Weight, ...]  # One matrix for the two side by side, or one for each.

    def serving(self, target: Program) -> Program:
        """The model, with the states that these layers read at the end of its outputs."""
        return replace(target, outputs=self.program.outputs)


def has_prediction(spec: DecoderSpec, ledger: Ledger) -> bool:
    return any(binder.has("token_norm") for binder in _binders(spec, ledger))


def map_prediction(
    spec: DecoderSpec, stored: Mapping[str, TensorInfo], model: str, family: str
) -> Prediction:
    ledger, hidden = Ledger(stored, stored), spec.hidden_size
    if not (spec.prediction and spec.prediction.keeps_streams):
        spec = replace(spec, streams=None, final_norm=True)
    assert spec.prediction is not None
    binders, workspace = _binders(spec, ledger), Workspace({HIDDEN: hidden})

    def holder(part: str) -> Scope:
        """Families differ in which of the layers holds these parts, if any does."""
        binder = next((each for each in binders if each.has(part)), binders[0])
        return Scope(spec, binder, workspace)

    parts = {"joining": 2} if holder("joining").binder.has("joining") else _JOINED_APART
    joining = tuple(holder(p).binder.linear(p, hidden, n * hidden).weight for p, n in parts.items())
    count = spec.streams.count if spec.streams else 1
    start = holder("token_norm").buffer(STREAMS, count * hidden) if spec.streams else HIDDEN
    layers = tuple(
        lower_layer(Scope(spec, binder, workspace), layer)
        for binder, layer in zip(binders, spec.prediction.layers, strict=False)
    )
    ending = read(holder("final:stream_norm"), spec.streams, FINAL) if spec.streams else []
    if spec.final_norm:
        ending.append(Normalize(HIDDEN, HIDDEN, holder("guess_norm").norm("guess_norm")))
    # Gated streams each have norms of their own.
    groups = count if spec.streams and spec.streams.rank else 1
    state_norm = holder("state_in_norm").binder.norm("state_in_norm", hidden, spec.norm, groups)
    token_norm = holder("token_norm").norm("token_norm")
    ledger.settle(model, family, Monitor())
    program = Program(
        hidden,
        workspace.buffers,
        layers=layers,
        epilogue=tuple(ending),
        ropes=tuple(workspace.ropes),
        loose_weights=joining,
        max_context=spec.max_context,
        carried=(start,),
        inputs=(start,),
        outputs=tuple(dict.fromkeys((HIDDEN, start))),
    )
    return Prediction(program, token_norm, state_norm, joining)


def _binders(spec: DecoderSpec, ledger: Ledger) -> list[Binder]:
    """One for each of the layers, and then one for what lies outside them."""
    if (prediction := spec.prediction) is None:
        return []
    first, base = 0 if prediction.base else len(spec.layers), base_of(spec, ledger)
    numbers = (*range(first, first + len(prediction.layers)), None)
    names = replace(spec.names, layer=prediction.layer or spec.names.layer)
    return [Binder(ledger, names, prediction.base or base, number) for number in numbers]
