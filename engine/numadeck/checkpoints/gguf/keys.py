"""Accounts for the keys of a GGUF file that describe its network."""

import numpy as np

from numadeck.checkpoints.embedding import EmbeddingRecipe, Pooling
from numadeck.checkpoints.gguf.config import GRANITE_SCALES, YARN_OPTIONS, renormalizes
from numadeck.checkpoints.gguf.metadata import Metadata
from numadeck.errors import UnsupportedModelError

POOLING_TYPES: dict[Pooling, int] = {"mean": 1, "first": 2, "last": 3}

_READ = frozenset({
    ".block_count", ".context_length", ".embedding_length", ".feed_forward_length",
    ".hidden_activation", ".pooling_type", ".expert_count", ".expert_used_count",
    ".attention.head_count", ".attention.head_count_kv", ".attention.key_length",
    ".attention.layer_norm_rms_epsilon", ".attention.sliding_window", ".rope.dimension_count",
    ".rope.freq_base", ".rope.scale_linear", ".rope.scaling.type", ".rope.scaling.factor",
    ".rope.scaling.original_context_length", *YARN_OPTIONS.values(),
})  # fmt: skip
# The tensors show these too, or converters write them for every model without meaning them.
_HARMLESS = frozenset({
    ".vocab_size", ".vocab_size_unpadded", ".attention.value_length", ".expert_shared_count",
    ".expert_feed_forward_length", ".expert_shared_feed_forward_length", ".nextn_predict_layers",
    ".leading_dense_block_count", ".attention.layer_norm_epsilon", ".use_parallel_residual",
    ".tensor_data_layout", ".rope.scaling.finetuned", ".classifier.output_labels",
})  # fmt: skip
# What a key switches on, and the values that leave it off.
_UNIMPLEMENTED: dict[str, tuple[str, tuple[object, ...]]] = {
    ".attention.causal": ("bidirectional attention", (True,)),
    ".attention.max_alibi_bias": ("ALiBi", (0,)),
    ".attention.clamp_kqv": ("clamped projections", (0,)),
    ".attention.sliding_window": ("a sliding window", (0,)),
    ".attention.sliding_window_pattern": ("windows in some layers only", ()),
    ".attention.temperature_scale": ("an attention temperature", (0,)),
    ".attention.scale": ("its own attention scale", (0,)),
    ".attn_logit_softcapping": ("soft-capped attention scores", (0,)),
    ".final_logit_softcapping": ("soft-capped logits", (0,)),
    ".embedding_scale": ("scaled embeddings", (0, 1)),
    ".residual_scale": ("scaled residuals", (0, 1)),
    ".logit_scale": ("scaled logits", (0, 1)),
    ".expert_weights_scale": ("scaled expert weights", (0, 1)),
    ".expert_gating_func": ("a router other than softmax", (0, 1)),
    ".expert_group_count": ("groups of experts", (0, 1)),
    ".expert_group_used_count": ("groups of experts", (0, 1)),
    ".rope.dimension_sections": ("rope in sections", ()),
    ".rope.scaling.alpha": ("a scaled rope base", (0, 1)),
    ".rope.scaling.attn_factor": ("a rope magnitude without YaRN", (1,)),
    ".rope.scaling.yarn_ext_factor": ("partial YaRN", (-1, 1)),
    ".rope.scaling.yarn_log_multiplier": ("DeepSeek's YaRN", (0,)),
}


def check_keys(metadata: Metadata) -> tuple[str, ...]:
    """Refuse what would change the results, and warn of keys whose meaning is unknown."""
    architecture, known = metadata.architecture, {*_READ, *_HARMLESS}
    if architecture == "granitemoe":
        known = known - {".attention.sliding_window"} | {*GRANITE_SCALES.values()}
    if metadata.get(".rope.scaling.type", str) == "yarn":
        known.add(".rope.scaling.attn_factor")
    off = _UNIMPLEMENTED | {
        ".expert_weights_norm": ("another norm of expert weights", (renormalizes(architecture),)),
        ".embedding_length_out": ("a projected output", (metadata.get(".embedding_length", int),)),
    }
    unknown = []
    for key, value in metadata.values.items():
        own = key.removeprefix(architecture)
        if not key.startswith(f"{architecture}.") or own in known:
            continue
        if own not in off:
            unknown.append(key[:80])
        elif isinstance(value, np.ndarray) or value not in off[own][1]:
            raise _refusal(metadata, f"{off[own][0]} ({key})")
    if not unknown:
        return ()
    return (f"{metadata.label} has keys that numadeck does not know: {', '.join(unknown[:8])}.",)


def stated_pooling(metadata: Metadata) -> EmbeddingRecipe:
    stated = metadata.get(".pooling_type", int)
    modes = tuple(mode for mode, code in POOLING_TYPES.items() if code == stated)
    if stated and not modes:
        kind = "a ranking head" if stated == 4 else "an unknown pooling"
        raise _refusal(metadata, f"{kind} ({metadata.architecture}.pooling_type)")
    return EmbeddingRecipe(modes)


def _refusal(metadata: Metadata, feature: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{metadata.label} uses {feature}, which numadeck does not implement for its family.",
        "Choose a file without it.",
    )
