"""adapter_config.json. An option that is not known to be harmless is refused."""

import math
import re
from typing import Any

import msgspec

from numadeck import limits
from numadeck.errors import CheckpointError, UnsupportedModelError

MERGE_IT = "Merge it into its base with peft, and open the result."
# They only matter in training, or the tensors show what they say.
_HARMLESS = {
    "auto_mapping", "peft_version", "inference_mode", "r", "target_modules", "exclude_modules",
    "lora_dropout", "fan_in_fan_out", "bias", "modules_to_save", "layers_to_transform",
    "layers_pattern", "rank_pattern", "megatron_config", "megatron_core", "eva_config",
    "qalora_group_size", "runtime_config", "ensure_weight_tying", "merge_weights",
}  # fmt: skip
# The others change the base's weights before training, in ways that the adapter does not record.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_MOST_REPEATS = 3


class Options(msgspec.Struct, frozen=True):
    peft_type: str
    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    lora_alpha: float = 8.0
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True

    def scale(self, module: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        own = (alpha for key, alpha in patterns if re.match(rf"(.*\.)?({key})$", module))
        return next(own, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def read_options(values: dict[str, Any], label: str) -> Options:
    try:
        options = msgspec.convert(values, Options, strict=False)
        for pattern in options.alpha_pattern or ():
            re.compile(f"({pattern})")
    except (msgspec.ValidationError, re.error) as error:
        raise CheckpointError(
            f"{label} is unusable: {error}.", "Give an adapter as peft saves it."
        ) from None
    known = {*_HARMLESS, *Options.__struct_fields__}
    features = [key for key, value in values.items() if value and key not in known]
    if options.init_lora_weights not in _PLAIN_STARTS:
        features.insert(0, f"init_lora_weights={options.init_lora_weights}")
    if options.peft_type.upper() != "LORA":
        features.insert(0, f"the method {options.peft_type}")
    if not all(map(_is_quick, options.alpha_pattern or ())):
        features.append("nested repeats in alpha_pattern")
    if features:
        raise UnsupportedModelError(
            f"{label} uses {features[0]:.80}, which numadeck does not implement.", MERGE_IT
        )
    limits.check_limit(label, len(options.alpha_pattern or ()), limits.SHARDS, "patterns")
    return options


def _is_quick(pattern: str) -> bool:
    """Matching cannot be interrupted, so an expression must not be able to take for ever."""
    repeats = len(re.findall(r"[*+?{(]", pattern))
    return repeats <= _MOST_REPEATS and not re.search(r"\)[*+{]", pattern)
