"""Accounts for the keys of a GGUF file that describe its network."""

from collections.abc import Callable

import numpy as np

from numadeck.architectures.gguf.file import GgufFile
from numadeck.architectures.spec import DecoderSpec, ExpertsSpec
from numadeck.errors import UnsupportedModelError

# The tensors show these too, or converters write them for every model without meaning them.
_HARMLESS = frozenset({
    ".vocab_size", ".vocab_size_unpadded", ".attention.value_length", ".expert_shared_count",
    ".expert_feed_forward_length", ".expert_shared_feed_forward_length",
    ".leading_dense_block_count", ".attention.layer_norm_epsilon", ".use_parallel_residual",
    ".tensor_data_layout", ".rope.scaling.finetuned", ".classifier.output_labels",
    ".pooling_type", ".expert_used_count", ".attention.value_length_swa",
})  # fmt: skip
# What a key switches on, and the values that leave it off.
_UNIMPLEMENTED: dict[str, tuple[str, tuple[object, ...]]] = {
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
    ".swiglu_clamp_exp": ("clamped experts", (0,)),
    ".rope.dimension_sections": ("rope in sections", ()),
    ".rope.scaling.alpha": ("a scaled rope base", (0, 1)),
    ".rope.scaling.attn_factor": ("a rope magnitude without YaRN", (1,)),
    ".rope.scaling.yarn_ext_factor": ("partial YaRN", (-1, 1)),
    ".rope.scaling.yarn_log_multiplier": ("DeepSeek's YaRN", (0,)),
}
_SCORINGS = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}
# These are read for every family, which then may not follow them.
_OF_EXPERTS: dict[str, tuple[str, Callable[[ExpertsSpec], float]]] = {
    ".expert_weights_scale": ("scaled expert weights", lambda each: each.scale),
    ".expert_weights_norm": (
        "another norm of expert weights",
        lambda each: each.routing.renormalize,
    ),
    ".expert_gating_func": ("another router", lambda each: _SCORINGS[each.routing.scoring]),
    ".expert_group_count": ("groups of experts", lambda each: each.routing.groups),
    ".expert_group_used_count": ("groups of experts", lambda each: each.routing.top_groups),
}


def check_keys(file: GgufFile, spec: DecoderSpec) -> tuple[str, ...]:
    """Refuse what would change the results, and warn of keys whose meaning is unknown."""
    _check_followed(file, spec)
    metadata, architecture = file.metadata, file.metadata.architecture
    outputs = (spec.hidden_size, spec.hidden_size * (spec.streams.count if spec.streams else 1))
    off = _UNIMPLEMENTED | {".embedding_length_out": ("a projected output", outputs)}
    unknown = []
    for key, value in metadata.values.items():
        own = key.removeprefix(architecture)
        if not key.startswith(f"{architecture}.") or own in file.used_keys or own in _HARMLESS:
            continue
        if own not in off:
            unknown.append(key[:80])
        elif isinstance(value, np.ndarray) or value not in off[own][1]:
            raise _refusal(file, off[own][0], own)
    if not unknown:
        return ()
    return (f"{metadata.label} has keys that numadeck does not know: {', '.join(unknown[:8])}.",)


def _check_followed(file: GgufFile, spec: DecoderSpec) -> None:
    rotated = file.get(".rope.dimension_count", int)
    widths = {each.rope.width for each in spec.attentions if each.rope}
    if rotated and widths and rotated not in widths:
        raise _refusal(file, "rope on only part of each head", ".rope.dimension_count")
    parts = (each for layer in spec.layers for each in (layer.feed_forward, layer.beside))
    experts = next((each for each in parts if isinstance(each, ExpertsSpec)), None)
    for key, (feature, followed) in _OF_EXPERTS.items():
        stated = file.value(key)
        if experts and (stated or stated is False) and stated != followed(experts):
            raise _refusal(file, feature, key)


def _refusal(file: GgufFile, feature: str, key: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{file.metadata.label} uses {feature} ({file.metadata.architecture}{key}), "
        "which numadeck does not implement for its family.",
        "Choose a file without it.",
    )
