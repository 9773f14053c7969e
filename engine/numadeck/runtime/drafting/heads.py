"""Guesses from the target's hidden state. Matrices run on a backend, and the rest in numpy."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from numadeck.architectures.draft_heads.medusa import Medusa
from numadeck.architectures.draft_heads.mlp_speculator import Speculator
from numadeck.architectures.program import weights_in
from numadeck.architectures.reading import read_weight
from numadeck.architectures.weights import Weight
from numadeck.arrays import Floats
from numadeck.backends.backend import Backend
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor
from numadeck.runtime.drafting.source import DraftSource

_erf = np.vectorize(math.erf, otypes=[np.float32])


class HeadSource(DraftSource):
    needs_hidden = True

    def __init__(self, network: Medusa | Speculator, checkpoint: Checkpoint, own: Backend) -> None:
        self._backend = own
        self._vectors = {
            weight: read_weight(checkpoint, weight)
            for weight in weights_in(network)
            if weight.is_vector
        }

    @abstractmethod
    def predictions(self, hidden: Floats, token: int) -> Iterator[tuple[int, Floats]]:
        """Each guess after `token`, which `hidden` predicted, with the logits behind it."""

    def guess(
        self, tokens: Sequence[int], hidden: Floats | None, count: int, monitor: Monitor
    ) -> list[int]:
        assert hidden is not None
        return [token for token, _ in islice(self.predictions(hidden, tokens[-1]), count)]

    def close(self) -> None:
        self._backend.close()

    def _plus(self, values: Floats, bias: Weight | None) -> Floats:
        return values + self._vectors[bias] if bias else values


class MedusaSource(HeadSource):
    def __init__(
        self, network: Medusa, checkpoint: Checkpoint, own: Backend, target: Backend
    ) -> None:
        super().__init__(network, checkpoint, own)
        self.longest = len(network.heads)
        self._heads = network.heads
        self._target = target
        every_token = np.arange(target.program.vocabulary or 0)
        self._tokens = self._vectors[network.token_map][0] if network.token_map else every_token
        if not np.isin(self._tokens, every_token).all():
            raise CheckpointError(
                f"The token_map of {checkpoint.name} names tokens that the model does not have.",
                "Choose the draft head that was trained for this model.",
            )

    def predictions(self, hidden: Floats, token: int) -> Iterator[tuple[int, Floats]]:
        for head in self._heads:
            state = hidden[None]
            for block in head.blocks:
                inner = self._plus(self._backend.multiply(block.weight.name, state), block.bias)
                state = state + _silu(inner)
            if head.output:
                logits = self._backend.multiply(head.output.name, state)[0]
            else:
                logits = self._target.multiply("head", state)[0]
            yield int(self._tokens[logits.argmax()]), logits


class SpeculatorSource(HeadSource):
    def __init__(self, network: Speculator, checkpoint: Checkpoint, own: Backend) -> None:
        super().__init__(network, checkpoint, own)
        self.longest = len(network.stages)
        self._network = network
        self._checkpoint = checkpoint

    def predictions(self, hidden: Floats, token: int) -> Iterator[tuple[int, Floats]]:
        network, state = self._network, hidden[None]
        if network.scales_input:
            state = _rms_norm(state, network.stages[0].norm.epsilon) / np.float32(math.sqrt(2))
        for stage in network.stages:
            embedded = read_weight(self._checkpoint, stage.embedding, 0, token, token + 1)
            state = self._backend.multiply(stage.projection.name, state)
            state = _rms_norm(
                state + np.float32(network.embedding_scale) * embedded, stage.norm.epsilon
            )
            assert stage.norm.weight is not None
            state = _gelu(self._plus(state * self._vectors[stage.norm.weight], stage.norm.bias))
            logits = self._backend.multiply(stage.output.name, state)[0]
            token = int(logits.argmax())
            yield token, logits


def _rms_norm(values: Floats, epsilon: float) -> Floats:
    return values / np.float32(math.sqrt(np.square(values, dtype=np.float64).mean() + epsilon))


def _silu(values: Floats) -> Floats:
    # The sigmoid written with tanh, which cannot overflow.
    return np.asarray(values / 2 * (1 + np.tanh(values / 2)), np.float32)


def _gelu(values: Floats) -> Floats:
    return np.asarray(values / 2 * (1 + _erf(values / math.sqrt(2))), np.float32)
