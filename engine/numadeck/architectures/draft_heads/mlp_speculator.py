"""The MLP speculator: a chain of stages, each reading the last one's state and guess."""

import functools
import math
from dataclasses import dataclass

from numadeck.architectures.config import Config
from numadeck.architectures.ledger import Ledger
from numadeck.architectures.operations import Norm
from numadeck.architectures.weights import Source, Weight
from numadeck.settings import Role

_EPSILON = 1e-6


@dataclass(frozen=True, slots=True)
class Stage:
    """state = gelu(norm(projection · state + embedding_scale · embedding[token]))"""

    projection: Weight
    embedding: Weight
    norm: Norm
    output: Weight


@dataclass(frozen=True, slots=True)
class Speculator:
    stages: tuple[Stage, ...]
    embedding_scale: float
    scales_input: bool  # The first state is RMS-normed and divided by √2.

    @property
    def matrices(self) -> tuple[Weight, ...]:
        """Without the embeddings: a guess needs one row, which is read when it is wanted."""
        used = (weight for stage in self.stages for weight in (stage.projection, stage.output))
        return tuple(dict.fromkeys(used))


def mlp_speculator(config: Config, hidden: int, vocabulary: int, ledger: Ledger) -> Speculator:
    count = config.with_defaults(n_predict=3).size("n_predict")
    width, is_tied = config.optional_size("inner_dim") or hidden, config.flag("tie_weights")
    prefix = "speculator." if any(name.startswith("speculator.") for name in ledger.stored) else ""

    @functools.cache
    def weight(name: str, role: Role, *shape: int) -> Weight:
        return Weight(name, role, None, shape, (Source(ledger.need(prefix + name, shape)),))

    def stage(index: int) -> Stage:
        own, projection = (0, min(index, 1)) if is_tied else (index, index)
        if is_tied:  # Some files repeat the shared tensors for every stage.
            modules = [f"{prefix}{module}.{index}" for module in ("proj", "emb", "ln", "head")]
            ledger.skipped |= {f"{name}.{end}" for name in modules for end in ("weight", "bias")}
        gain = weight(f"ln.{own}.weight", "norm", width)
        bias = weight(f"ln.{own}.bias", "bias", width)
        return Stage(
            weight(f"proj.{projection}.weight", "up", width, width if index else hidden),
            weight(f"emb.{own}.weight", "embedding", vocabulary, width),
            Norm(gain, _EPSILON, bias),
            weight(f"head.{own}.weight", "head", vocabulary, width),
        )

    state_share = 0.5 ** (0.5 / count)
    token_share = math.sqrt((1 - state_share**2) * width / 2)
    stages = tuple(stage(index) for index in range(count))
    return Speculator(stages, token_share / state_share, config.flag("scale_input"))
