"""From a `quantization_config` to the quantized layers that a checkpoint holds."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from numadeck.checkpoints.prequantized.float4 import Mxfp4Layer, Nvfp4Layer
from numadeck.checkpoints.prequantized.layer import Layer
from numadeck.checkpoints.prequantized.layers import AwqLayer, GptqLayer, PackedLayer, ScaledLayer
from numadeck.checkpoints.stored.checkpoint import StoredCheckpoint
from numadeck.errors import CheckpointError, UnsupportedModelError

T = TypeVar("T")
Length = Annotated[int, msgspec.Meta(ge=1, le=1 << 28)]
GroupSize = Annotated[int, msgspec.Meta(ge=-1, le=1 << 28)]
_OTHER_RELEASE = "Use the model's bf16, GGUF, AWQ, GPTQ, fp8, FP4 or compressed-tensors release."
_WHOLE_ROWS = -1


class _Awq(msgspec.Struct):
    bits: Literal[4] = 4
    group_size: GroupSize = 128
    zero_point: Literal[True] = True
    version: Literal["gemm"] = "gemm"
    format: Literal["gemm"] = "gemm"


class _Gptq(msgspec.Struct):
    bits: Literal[2, 3, 4, 8]
    group_size: GroupSize = _WHOLE_ROWS
    sym: bool = False  # Unless promised, zero points are kept.
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] = "gptq"
    is_marlin_format: Literal[False] = False


class _Fp8(msgspec.Struct):
    weight_block_size: tuple[Length, Length] = (1, _WHOLE_ROWS)


class _ModelOptimizer(msgspec.Struct):
    quant_algo: Literal["nvfp4", "w4a16_nvfp4", "fp8", "mixed_precision"]


class _Weights(msgspec.Struct, frozen=True):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    group_size: GroupSize | None = None
    block_structure: tuple[Length, Length] | None = None


class _Group(msgspec.Struct):
    weights: _Weights | None = None


class _Compressed(msgspec.Struct):
    format: Literal[
        "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision",
        "nvfp4-pack-quantized", "mxfp4-pack-quantized",
    ]  # fmt: skip
    config_groups: dict[str, _Group]
    # Rotations that would have to be applied to the activations.
    transform_config: Annotated[dict[str, Any], msgspec.Meta(max_length=0)] = {}


def find_layers(stored: StoredCheckpoint, options: Mapping[str, Any]) -> Iterator[Layer]:
    """Layers that were left unquantized are told by their tensors, not by the config's lists."""
    method = str(options.get("quant_method")).lower().replace("_", "-")
    if method == "awq":
        awq = _parse(stored, options, _Awq)
        for prefix in _prefixes(stored, "qweight"):
            yield AwqLayer(stored, prefix, awq.group_size)
    elif method == "gptq":
        gptq = _parse(stored, options, _Gptq)
        for prefix in _prefixes(stored, "qweight"):
            yield GptqLayer(
                stored,
                prefix,
                bits=gptq.bits,
                group_size=gptq.group_size,
                symmetric=gptq.sym,
                zero_offset=int((gptq.checkpoint_format or gptq.format) == "gptq"),
            )
    elif method == "fp8":
        block = _parse(stored, options, _Fp8).weight_block_size
        for prefix in _narrow_prefixes(stored):
            codes, scales = f"{prefix}.weight", f"{prefix}.scale"
            # DeepSeek V4 keeps its experts in 4 bits, as bytes that are not fp8.
            if stored.tensors[codes].encoding == "i8" and scales in stored.tensors:
                yield Mxfp4Layer(stored, prefix, codes, scales)
            else:
                yield ScaledLayer(stored, prefix, block)
    elif method == "mxfp4":
        for name in (name for name in stored.tensors if name.endswith("_blocks")):
            prefix = name.removesuffix("_blocks")
            yield Mxfp4Layer(stored, prefix, name, f"{prefix}_scales")
    elif method == "modelopt":
        _parse(stored, options, _ModelOptimizer)
        for prefix in _prefixes(stored, "weight_scale_2"):
            yield Nvfp4Layer(stored, prefix, f"{prefix}.weight")
        for prefix in _narrow_prefixes(stored):
            yield ScaledLayer(stored, prefix, (1, _WHOLE_ROWS))
    elif method == "compressed-tensors":
        groups = _parse(stored, options, _Compressed).config_groups.values()
        schemes = [*dict.fromkeys(group.weights for group in groups if group.weights)]
        for prefix in (*_prefixes(stored, "weight_packed"), *_narrow_prefixes(stored)):
            yield _compressed_layer(stored, prefix, schemes or [_Weights()])
    else:
        raise UnsupportedModelError(
            f"{stored.name} is quantized with {method:.80}, which numadeck cannot read.",
            _OTHER_RELEASE,
        )


def _parse(stored: StoredCheckpoint, options: Mapping[str, Any], kind: type[T]) -> T:
    given = {
        key: value.lower() if isinstance(value, str) else value
        for key, value in options.items()
        if value is not None
    }
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise UnsupportedModelError(
            f"The quantization_config of {stored.name} is not supported: {error}.", _OTHER_RELEASE
        ) from None


def _prefixes(stored: StoredCheckpoint, suffix: str) -> list[str]:
    return [name.rpartition(".")[0] for name in stored.tensors if name.endswith(f".{suffix}")]


def _narrow_prefixes(stored: StoredCheckpoint) -> list[str]:
    return [
        prefix
        for prefix in _prefixes(stored, "weight")
        if stored.tensors[f"{prefix}.weight"].encoding in {"fp8", "fp8_e5m2", "i8"}
    ]


def _compressed_layer(stored: StoredCheckpoint, prefix: str, schemes: list[_Weights]) -> Layer:
    """The scheme that fits the layer's shapes; `targets` are patterns that we will not run."""
    packed, fitting, faults = stored.tensors.get(f"{prefix}.weight_packed"), [], []
    if packed and packed.encoding == "u8":
        if f"{prefix}.weight_global_scale" in stored.tensors:
            return Nvfp4Layer(stored, prefix, packed.name)
        return Mxfp4Layer(stored, prefix, packed.name, f"{prefix}.weight_scale")
    for scheme in schemes:
        group_size = scheme.group_size or _WHOLE_ROWS
        try:
            if packed is None:
                return ScaledLayer(stored, prefix, scheme.block_structure or (1, group_size))
            if scheme.type == "int":
                fitting.append(PackedLayer(stored, prefix, scheme.num_bits, group_size))
        except CheckpointError as fault:
            faults.append(fault)
    if len({(layer.columns, layer.group_size) for layer in fitting}) == 1:
        return fitting[0]
    if faults and not fitting:
        raise faults[0]
    raise UnsupportedModelError(
        f"{prefix} in {stored.name} is packed in a way that numadeck cannot tell or read.",
        _OTHER_RELEASE,
    )
