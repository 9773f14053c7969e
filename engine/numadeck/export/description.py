"""A decoder as GGUF metadata. What llama.cpp would silently run otherwise is refused."""

from dataclasses import dataclass, field
from typing import Any

from numadeck.architectures import rope_config
from numadeck.architectures.config import Config
from numadeck.architectures.families.granite import GRANITE_KEYS
from numadeck.architectures.gguf.config import YARN_OPTIONS
from numadeck.architectures.rope import DynamicRope
from numadeck.architectures.spec import AttentionSpec, DecoderSpec, ExpertsSpec, FeedForwardSpec
from numadeck.checkpoints.gguf.checkpoint import POOLING_TYPES
from numadeck.errors import UnsupportedModelError
from numadeck.loading.embedding import choose_recipe
from numadeck.loading.inspection import Inspection
from numadeck.protocol.export_report import ARCHITECTURES
from numadeck.protocol.preview import Preview


@dataclass
class Description:
    architecture: str
    # A key that starts with a dot belongs to the architecture. None leaves a key out.
    metadata: dict[str, Any] = field(default_factory=dict)
    rope_factors: tuple[float, ...] | None = None
    notices: list[str] = field(default_factory=list)


def describe(inspection: Inspection, preview: Preview) -> Description:
    spec, config = inspection.mapped.spec, inspection.mapped.config
    description = Description(ARCHITECTURES[preview.summary.family])
    _check_layers(spec, description.architecture)
    attention, feed_forward = _first_layer(spec)
    description.metadata = {
        "general.name": preview.name.rpartition("/")[2].removesuffix(".gguf"),
        ".vocab_size": spec.vocabulary,
        ".block_count": len(spec.layers),
        ".context_length": config.get("max_position_embeddings") or spec.max_context,
        ".embedding_length": spec.hidden_size,
        ".feed_forward_length": feed_forward.width,
        ".attention.head_count": attention.heads,
        ".attention.head_count_kv": attention.kv_heads,
        ".attention.key_length": attention.head_width,
        ".attention.value_length": attention.head_width,
        ".attention.layer_norm_rms_epsilon": float(spec.norm.epsilon),
    }
    if isinstance(feed_forward, ExpertsSpec):
        description.metadata |= {
            ".expert_count": feed_forward.count,
            ".expert_used_count": feed_forward.routing.top_k,
            ".expert_feed_forward_length": feed_forward.width,
            ".expert_shared_feed_forward_length": feed_forward.shared_width,
        }
    if description.architecture == "granitemoe":
        scales = {
            "attention_multiplier": attention.scale or attention.head_width**-0.5,
            "embedding_multiplier": spec.embedding_scale,
            "residual_multiplier": spec.residual_scale,
            "logits_scaling": 1 / spec.logit_scale,
        }
        description.metadata |= {name: float(scales[key]) for key, name in GRANITE_KEYS.items()}
    _describe_pooling(description, inspection, preview)
    _describe_rope(description, spec, Config(config))
    _describe_window(description, spec)
    return description


def _first_layer(spec: DecoderSpec) -> tuple[AttentionSpec, FeedForwardSpec | ExpertsSpec]:
    """In the families that can be exported, every layer has both."""
    feed_forward = spec.layers[0].feed_forward
    assert feed_forward is not None
    return spec.attentions[0], feed_forward


def _cannot_run(what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"This model cannot be exported: llama.cpp does not run its family with {what}.",
        "Run it in numadeck; `numadeck serve` offers it to other programs.",
    )


def _check_layers(spec: DecoderSpec, architecture: str) -> None:
    attention, feed_forward = _first_layer(spec)
    if not attention.is_causal:
        raise _cannot_run("bidirectional attention")
    has_experts = all(isinstance(layer.feed_forward, ExpertsSpec) for layer in spec.layers)
    if architecture.endswith("moe") and not has_experts:
        raise _cannot_run("layers that have no experts")
    if feed_forward.activation != "silu":
        raise _cannot_run(f"the activation {feed_forward.activation}")
    if architecture.startswith("qwen"):
        if attention.output_bias:
            raise _cannot_run("a bias on the attention's output")
        if not isinstance(feed_forward, ExpertsSpec) and feed_forward.bias:
            raise _cannot_run("biases in the feed-forward")
    is_square = attention.heads * attention.head_width == spec.hidden_size
    if architecture.startswith("qwen2") and not is_square:
        raise _cannot_run("heads that do not add up to the hidden size")
    if isinstance(feed_forward, ExpertsSpec):
        if feed_forward.routing.renormalize == (architecture == "qwen2moe"):
            raise _cannot_run(f"norm_topk_prob set to {feed_forward.routing.renormalize}")
        if architecture == "qwen2moe" and not feed_forward.shared_width:
            raise _cannot_run("no shared expert")


def _describe_pooling(description: Description, inspection: Inspection, preview: Preview) -> None:
    stated = inspection.checkpoint.embedding
    recipe, _ = choose_recipe(stated, preview.settings, preview.summary.hidden_size)
    if preview.summary.task != "embed":
        if stated.modes or stated.problem:
            description.notices.append(
                "To keep the model's pooling, export it with the task embed."
            )
        return
    if len(recipe.modes) > 1 or recipe.modes[0] not in POOLING_TYPES:
        raise _cannot_run(f"{preview.pooling} pooling")
    if learned := [stage.name for stage in recipe.stages if stage.widths]:
        raise _cannot_run(f"a {learned[0]} module after the pooling")
    description.metadata[".pooling_type"] = POOLING_TYPES[recipe.modes[0]]
    left_out = {
        f"put {recipe.prompt!r} before each text": recipe.prompt,
        "give texts in lower case": recipe.lower_case,
        f"keep the first {recipe.most_dimensions} dimensions": recipe.most_dimensions,
    }
    if steps := [step for step, is_needed in left_out.items() if is_needed]:
        description.notices.append(f"GGUF cannot say how to embed, so {' and '.join(steps)}.")


def _describe_rope(description: Description, spec: DecoderSpec, config: Config) -> None:
    rope, metadata = spec.attentions[0].rope, description.metadata
    assert rope is not None
    settings = rope_config.rope_settings(
        config.with_defaults(max_position_embeddings=spec.max_context)
    )
    kind, stored = rope_config.rope_kind(settings), config.values.get(rope_config.STORED_FACTORS)
    metadata |= {".rope.dimension_count": rope.width, ".rope.freq_base": float(rope.base)}
    if kind == "longrope" or (kind == "yarn" and settings.values.get("truncate") is False):
        raise _cannot_run(f"this {kind} scaling")
    if isinstance(rope, DynamicRope):
        metadata[".context_length"] = rope.trained_length
        description.notices.append(
            f"llama.cpp has no dynamic rope, so the context is {rope.trained_length:,} tokens."
        )
    if kind not in ("linear", "yarn"):
        description.rope_factors = rope.divisors
    else:
        description.rope_factors = stored and tuple(stored)
        factor = float(rope_config.scaling_factor(settings))
        metadata |= {".rope.scaling.type": kind, ".rope.scaling.factor": factor}
    if description.rope_factors and description.architecture.startswith("qwen"):
        raise _cannot_run(f"{kind} rope factors")
    if kind == "yarn":
        _describe_yarn(description, settings, rope.magnitude)


def _describe_yarn(description: Description, settings: Config, magnitude: float) -> None:
    metadata = description.metadata
    original = settings.size("original_max_position_embeddings")
    metadata[".rope.scaling.original_context_length"] = original
    if (ratio := magnitude / rope_config.yarn_magnitude(settings, 1.0)) != 1:
        metadata[YARN_OPTIONS["attention_factor"]] = float(magnitude)
        metadata[".rope.scaling.attn_factor"] = ratio  # The one that llama.cpp reads.
    for key, usual in (("beta_fast", 32), ("beta_slow", 1)):
        if (value := settings.optional_number(key) or usual) != usual:
            metadata[YARN_OPTIONS[key]] = float(value)
            flag = f"--yarn-{key.replace('_', '-')} {value:g}"
            description.notices.append(f"Run llama.cpp with {flag}: it ignores the file's value.")


def _describe_window(description: Description, spec: DecoderSpec) -> None:
    windows = {attention.window for attention in spec.attentions}
    window = min((each for each in windows if each), default=None)
    if window is None or window >= spec.max_context:
        return
    if len(windows) == 1:
        description.metadata[".attention.sliding_window"] = window
    description.notices.append(
        f"llama.cpp ignores this family's sliding window, so it differs beyond {window:,} tokens."
    )
