"""Reads rope settings as transformers 4 and 5 write them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from numadeck.architectures.config import Config, invalid_config, unsupported
from numadeck.architectures.rope import DynamicRope, LongRope, Rope

# Set from a GGUF file's stored factors: one divisor for each pair's frequency.
STORED_FACTORS = "rope_freq_factors"


def rope_settings(config: Config) -> Config:
    """The rope keys, gathered from wherever this config keeps them."""
    nested = config.optional(dict[str, Any], "rope_scaling") or config.optional(
        dict[str, Any], "rope_parameters"
    )
    values = {key: value for key, value in (nested or {}).items() if value is not None}
    context = config.size("max_position_embeddings")
    if original := config.optional_size("original_max_position_embeddings"):
        values["original_max_position_embeddings"] = original
    return Config(values).with_defaults(
        rope_type="default",
        rope_theta=config.optional_number("rope_theta") or 10_000.0,
        partial_rotary_factor=config.optional_number("partial_rotary_factor") or 1.0,
        max_position_embeddings=context,
        original_max_position_embeddings=context,
        **{STORED_FACTORS: config.values.get(STORED_FACTORS)},
    )


def layer_rope_settings(config: Config, kind: str, **defaults: object) -> Config:
    """The same for one type of layer. `defaults` stand in if the config has nothing for it."""
    nested = Config(config.optional(dict[str, Any], "rope_parameters", "rope_scaling") or {})
    values = nested.optional(dict[str, Any], kind) or defaults
    own = config.with_values(rope_scaling=None, rope_parameters=values, partial_rotary_factor=None)
    return rope_settings(own)


def partial_rope(settings: Config, head_width: int) -> Rope:
    """On the share of a head that `partial_rotary_factor` gives."""
    if rope_kind(settings) == "proportional":
        return build_rope(settings, head_width)
    return build_rope(settings, int(head_width * settings.number("partial_rotary_factor")))


def hides_rope_base(config: Config) -> bool:
    """Whether a `rope_scaling` added to a transformers 5 config discards its base, as there."""
    scaling, parameters = (
        config.optional(dict[str, Any], key) or {} for key in ("rope_scaling", "rope_parameters")
    )
    is_restated = scaling.get("rope_theta") or config.values.get("rope_theta")
    return bool(scaling and parameters.get("rope_theta") and not is_restated)


def rope_kind(settings: Config) -> str:
    return settings.required(str, "rope_type", "type").lower()


def build_rope(settings: Config, width: int) -> Rope:
    if any(isinstance(value, dict) for value in settings.values.values()):
        raise unsupported("rope settings by layer type, in a family with one rope")
    kind = rope_kind(settings)
    if kind not in _SCALINGS:
        raise unsupported(f"the rope scaling {kind!r} (known: {', '.join(_SCALINGS)})")
    rope = Rope(width, settings.number("rope_theta"))
    if settings.optional(list[float], STORED_FACTORS):
        rope = replace(rope, divisors=_divisors(settings, STORED_FACTORS, width))
    return _SCALINGS[kind](rope, settings)


def scaled_context(settings: Config) -> int:
    """The longest sequence, for scalings that extend it without changing the stated maximum."""
    stated, kind = settings.size("max_position_embeddings"), rope_kind(settings)
    if kind not in ("linear", "dynamic", "yarn"):
        return stated
    trained = stated if kind == "dynamic" else settings.size("original_max_position_embeddings")
    return max(stated, int(trained * scaling_factor(settings)))


def yarn_magnitude(settings: Config, strength: float) -> float:
    return 0.1 * strength * math.log(max(scaling_factor(settings), 1.0)) + 1.0


def scaling_factor(settings: Config) -> float:
    return settings.optional_number("factor") or (
        settings.size("max_position_embeddings") / settings.size("original_max_position_embeddings")
    )


def _divisors(settings: Config, key: str, width: int) -> tuple[float, ...]:
    values = settings.required(list[float], key)
    if len(values) != width // 2 or min(values) <= 0:
        raise invalid_config(f"{key} must hold {width // 2} numbers above zero")
    return tuple(values)


def _slowed(rope: Rope, speed: object) -> Rope:
    """Multiply the frequencies by `speed`, one number or one for each pair."""
    divisors = np.array(rope.divisors or [1.0] * (rope.width // 2)) / np.asarray(speed)
    return replace(rope, divisors=tuple(divisors.tolist()))


def _linear(rope: Rope, settings: Config) -> Rope:
    return _slowed(rope, 1 / settings.number("factor"))


def _dynamic(rope: Rope, settings: Config) -> Rope:
    return DynamicRope(
        rope.width,
        rope.base,
        rope.divisors,
        trained_length=settings.size("max_position_embeddings"),
        factor=settings.number("factor"),
    )


def _llama3(rope: Rope, settings: Config) -> Rope:
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = rope.frequencies * settings.size("original_max_position_embeddings") / math.tau
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return _slowed(rope, kept + (1 - kept) / settings.number("factor"))


def _yarn(rope: Rope, settings: Config) -> Rope:
    if rope.base <= 1:
        raise invalid_config("YaRN needs a rope_theta above 1")
    settings = settings.with_defaults(truncate=True)
    trained = settings.size("original_max_position_embeddings")

    def pair_making(turns: float) -> float:
        return rope.width / 2 * math.log(trained / (turns * math.tau), rope.base)

    low = pair_making(settings.optional_number("beta_fast") or 32)
    high = pair_making(settings.optional_number("beta_slow") or 1)
    if settings.flag("truncate"):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.width - 1)
    slowed = np.clip((np.arange(rope.width // 2) - low) / (high - low or 0.001), 0, 1)

    own, shared = settings.optional_number("mscale"), settings.optional_number("mscale_all_dim")
    if own and shared:
        magnitude = yarn_magnitude(settings, own) / yarn_magnitude(settings, shared)
    else:
        magnitude = yarn_magnitude(settings, 1.0)
    rope = replace(rope, magnitude=settings.optional_number("attention_factor") or magnitude)
    return _slowed(rope, 1 - slowed + slowed / scaling_factor(settings))


def _longrope(rope: Rope, settings: Config) -> Rope:
    trained = settings.size("original_max_position_embeddings")
    magnitude = math.sqrt(1 + math.log(max(scaling_factor(settings), 1.0), max(trained, 2)))
    return LongRope(
        rope.width,
        rope.base,
        _divisors(settings, "short_factor", rope.width),
        settings.optional_number("attention_factor") or magnitude,
        trained_length=trained,
        long_divisors=_divisors(settings, "long_factor", rope.width),
    )


def _proportional(rope: Rope, settings: Config) -> Rope:
    """Only the first pairs turn, but they keep the frequencies and partners of the full width."""
    turning = int(settings.number("partial_rotary_factor") * rope.width // 2)
    factor = settings.optional_number("factor") or 1.0
    pairs = range(rope.width // 2)
    return replace(rope, divisors=tuple(factor if at < turning else math.inf for at in pairs))


_SCALINGS: dict[str, Callable[[Rope, Config], Rope]] = {
    "default": lambda rope, settings: rope,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
