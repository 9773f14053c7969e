"""Typed access to a model's config, with the family's own defaults behind it."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from numadeck.architectures.operations import Activation
from numadeck.errors import CheckpointError, UnsupportedModelError

T = TypeVar("T")

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
    "sigmoid": "sigmoid",
}
# Far above any real model. Mapping takes time and memory in proportion to these.
_MOST = {
    **dict.fromkeys(("num_hidden_layers", "num_layers", "num_nextn_predict_layers"), 1024),
    **dict.fromkeys(("num_attention_heads", "num_local_experts", "head_dim", "kv_channels"), 4096),
    **dict.fromkeys(("qk_rope_head_dim", "global_head_dim", "o_groups", "n_routed_experts"), 4096),
    **dict.fromkeys(("num_experts", "linear_num_key_heads", "heads_per_ngram"), 4096),
    **dict.fromkeys(("linear_conv_kernel_dim", "conv_kernel", "conv_L_cache", "ngram_size"), 16),
    **dict.fromkeys(("ple_conv_kernel_size", "hc_mult", "hc_count"), 16),
    "hc_sinkhorn_iters": 1024,
    "n_predict": 64,
    "num_labels": 1 << 20,
    "hidden_size": 1 << 20,
}


def invalid_config(problem: str) -> CheckpointError:
    return CheckpointError(
        f"The model's config is not usable: {problem}.",
        "Correct config.json, or download the model again.",
    )


def unsupported(feature: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"This model uses {feature}, which numadeck does not implement.",
        "Choose a checkpoint without it.",
    )


class Config:
    """A key that is left out takes its default; a null one counts as unset, as in transformers.

    Where several keys are given they are spellings of one setting, and the first one set wins.
    """

    def __init__(
        self, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
    ) -> None:
        self.values = values
        self._defaults = defaults or {}

    def with_defaults(self, **defaults: object) -> "Config":
        """Add defaults. Earlier ones win, so a family overrides the one that it builds on."""
        return Config(self.values, {**defaults, **self._defaults})

    def with_values(self, **values: object) -> "Config":
        return Config({**self.values, **values}, self._defaults)

    def optional(self, kind: type[T], *keys: str) -> T | None:
        stated = [key for key in keys if key in self.values]
        source = self.values if stated else self._defaults
        for key in keys:
            if (value := source.get(key)) is not None:
                try:
                    return msgspec.convert(value, kind, strict=False)
                except msgspec.ValidationError as error:
                    raise invalid_config(f"{key} is {value!r} ({error})") from None
        return None

    def required(self, kind: type[T], *keys: str) -> T:
        value = self.optional(kind, *keys)
        if value is None:
            raise invalid_config(f"{keys[0]} is not set")
        return value

    def size(self, *keys: str) -> int:
        value = self.required(int, *keys)
        most = next((_MOST[key] for key in keys if key in _MOST), 1 << 31)
        if not 1 <= value <= most:
            raise invalid_config(f"{keys[0]} is {value}, but must be from 1 to {most:,}")
        return value

    def optional_size(self, *keys: str) -> int | None:
        return self.size(*keys) if self.optional(int, *keys) else None

    def number(self, *keys: str) -> float:
        value = self.required(float, *keys)
        if not 0 < value < math.inf:
            raise invalid_config(f"{keys[0]} is {value}, but must be above zero")
        return value

    def optional_number(self, *keys: str) -> float | None:
        return self.number(*keys) if self.optional(float, *keys) else None

    def flag(self, *keys: str) -> bool:
        return bool(self.optional(bool, *keys))

    def activation(self, *keys: str) -> Activation:
        name = self.required(str, *keys)
        if name.lower() not in _ACTIVATIONS:
            raise unsupported(f"the activation {name!r}")
        return _ACTIVATIONS[name.lower()]

    def per_layer(self, kind: type[T], key: str, layers: int) -> list[T] | None:
        """Further entries belong to layers that only draft, and are dropped."""
        values = self.optional(list[kind], key)  # type: ignore[valid-type]
        if values is not None and len(values) < layers:
            raise invalid_config(f"{key} does not have one entry for each layer")
        return values and values[:layers]

    def kinds(self, key: str, layers: int, *known: str) -> list[str] | None:
        """The type of each layer, if the config lists them."""
        kinds = self.per_layer(str, key, layers)
        if unknown := set(kinds or ()) - set(known):
            raise unsupported(f"layers of type {', '.join(sorted(unknown)):.200}")
        return kinds

    def refuse(self, key: str, feature: str) -> None:
        """Stop if the config switches `feature` on."""
        if self.values.get(key):
            raise unsupported(f"{feature} ({key})")
