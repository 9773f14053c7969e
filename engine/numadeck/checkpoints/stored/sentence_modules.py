"""The modules that sentence-transformers puts after a model."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from numadeck import limits
from numadeck.arrays import Floats
from numadeck.checkpoints.embedding import EmbeddingRecipe, Pooling, Stage, Transform
from numadeck.checkpoints.files import ModelFiles, stays_inside
from numadeck.checkpoints.stored.safetensors import read_safetensors
from numadeck.checkpoints.stored.tensors import matrix_shape, to_floats
from numadeck.checkpoints.text.options import as_list
from numadeck.errors import CheckpointError
from numadeck.monitor import Monitor

_MODULES = "modules.json"
_MODEL_OPTIONS, _INPUT_OPTIONS = "config_sentence_transformers.json", "sentence_bert_config.json"
# By today's name, with the older switch, and in the order in which switched-on ones are joined.
_MODES: dict[str, tuple[Pooling, str]] = {
    "cls": ("first", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean_sqrt_len_tokens": ("root_mean", "mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "weightedmean_tokens"),
    "lasttoken": ("last", "lasttoken"),
}


def sigmoid(values: Floats) -> Floats:
    chances: Floats = np.exp(-np.logaddexp(0, -values))
    return chances


ACTIVATIONS: dict[str, Transform] = {
    "Sigmoid": sigmoid,
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "ReLU": lambda values: np.maximum(values, 0),
    "GELU": lambda values: values * (1 + np.vectorize(math.erf)(values / math.sqrt(2))) / 2,
}
_VECTOR = "sentence_embedding"


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _Inputs(msgspec.Struct):
    max_seq_length: int | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] | None = None
    processing_kwargs: dict[str, Any] | None = None


class _Options(msgspec.Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    activation_fn: str | None = None


class _Dense(msgspec.Struct):
    in_features: int
    out_features: int
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


def read_recipe(files: ModelFiles) -> EmbeddingRecipe:
    """A fault here is kept as the recipe's problem, since only embedding needs these files."""
    if not files.has(_MODULES):
        return EmbeddingRecipe()
    reader = _Reader(files)
    try:
        return replace(reader.recipe(), files=tuple(reader.used))
    except msgspec.DecodeError as error:
        problem = f"{files.label(reader.used[-1])} is unusable: {error}."
    except CheckpointError as error:
        problem = error.cause
    return EmbeddingRecipe(problem=problem)


class _Reader:
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self.used = [_MODULES]

    def recipe(self) -> EmbeddingRecipe:
        text = self._files.read_text(_MODULES, limits.CONFIG_BYTES)
        modules = msgspec.json.decode(text, type=list[_Module])
        limits.check_limit(self._files.label(_MODULES), len(modules), limits.NESTING, "modules")
        inputs = msgspec.convert(self._optional(_INPUT_OPTIONS), _Inputs, strict=False)
        if inputs.processing_kwargs or "message" in (inputs.modality_config or ()):
            raise self._unsupported("a chat template or processing_kwargs", _INPUT_OPTIONS)
        options = msgspec.convert(self._optional(_MODEL_OPTIONS), _Options, strict=False)
        recipe = EmbeddingRecipe(
            prompt=(options.prompts or {}).get(options.default_prompt_name or "") or "",
            lower_case=inputs.do_lower_case,
            most_dimensions=max(options.truncate_dim or 0, 0) or None,
            trained_tokens=inputs.max_seq_length or self._tokenizer_limit(),
            score_activation=options.activation_fn or "",
        )
        for module in modules:
            recipe = self._with_module(recipe, module)
        return recipe

    def _tokenizer_limit(self) -> int | None:
        stated = self._optional("tokenizer_config.json").get("model_max_length")
        return stated if type(stated) is int and stated > 0 else None

    def _with_module(self, recipe: EmbeddingRecipe, module: _Module) -> EmbeddingRecipe:
        package, kind = module.type.partition(".")[0], module.type.rpartition(".")[2]
        is_plain = package == "sentence_transformers" and stays_inside(module.path or "here")
        if is_plain and (kind == "Dropout" or (kind == "Transformer" and not module.path)):
            return recipe
        expected = ("Dense", "LayerNorm", "Normalize") if recipe.modes else ("Pooling",)
        if not is_plain or kind not in expected:
            raise self._unsupported(f"the module {module.type:.120}", _MODULES)
        folder = f"{module.path.rstrip('/')}/" if module.path else ""
        name = f"{folder}config.json"
        if kind == "Normalize" and not (folder and self._files.has(name)):
            options = {}
        else:
            self.used.append(name)
            options = self._files.read_object(name)
        if any(
            options.get(f"module_{end}_name") not in (None, _VECTOR) for end in ("input", "output")
        ):
            raise self._unsupported("other features than the pooled vector", name)
        if kind == "Pooling":
            pools_prompt = options.get("include_prompt") is not False
            return replace(recipe, modes=self._modes(options, name), pools_prompt=pools_prompt)
        return replace(recipe, stages=(*recipe.stages, self._stage(kind, options, folder)))

    def _modes(self, options: Mapping[str, Any], name: str) -> tuple[Pooling, ...]:
        switched = [key for key, (_, old) in _MODES.items() if options.get(f"pooling_mode_{old}")]
        stated = as_list(options.get("pooling_mode")) or switched or ["mean"]
        if unknown := [mode for mode in stated if str(mode) not in _MODES]:
            raise self._unsupported(f"the pooling {unknown[0]!r:.80}", name)
        return tuple(_MODES[mode][0] for mode in stated)

    def _stage(self, kind: str, options: Mapping[str, Any], folder: str) -> Stage:
        if kind == "Normalize":
            return Stage(kind, lambda: unit_vector)
        if kind == "LayerNorm":
            width = msgspec.convert(options.get("dimension"), int)
            return Stage(kind, partial(_layer_norm, self._weights(folder), width), (width, width))
        dense = msgspec.convert(options, _Dense)
        activation = dense.activation_function
        if not activation.startswith("torch.") or activation.rpartition(".")[2] not in ACTIVATIONS:
            raise self._unsupported(f"the activation {activation:.80}", f"{folder}config.json")
        widths = dense.in_features, dense.out_features
        return Stage(kind, partial(_dense, self._weights(folder), dense), widths)

    def _weights(self, folder: str) -> "_Weights":
        names = [f"{folder}model.safetensors", f"{folder}pytorch_model.bin"]
        name = next(filter(self._files.has, names), names[0])
        self._files.require_shards([name])
        self.used.append(name)
        return _Weights(self._files, name)

    def _optional(self, name: str) -> dict[str, Any]:
        if not self._files.has(name):
            return {}
        self.used.append(name)
        return self._files.read_object(name)

    def _unsupported(self, feature: str, name: str) -> CheckpointError:
        label = self._files.label(name)
        return CheckpointError(f"{label} embeds with {feature}, which numadeck does not implement.")


class _Weights:
    def __init__(self, files: ModelFiles, file: str) -> None:
        self._files = files
        self._file = file

    def read(self, name: str, shape: tuple[int, ...], is_optional: bool = False) -> Floats:
        """An optional tensor that is missing counts as zeros."""
        if self._file.endswith(".safetensors"):
            tensors = read_safetensors(self._files, self._file)
        else:
            from numadeck.checkpoints.stored.pickles import read_pickle

            tensors = read_pickle(self._files, self._file, Monitor())
        found = next((tensor for tensor in tensors if tensor.info.name == name), None)
        if found is None and is_optional:
            return np.zeros(shape, np.float32)
        if found is None or found.info.shape != shape:
            cause = f"{self._files.label(self._file)} holds no {name} of the shape {list(shape)}."
            raise CheckpointError(cause, limits.DAMAGED)
        elements = found.read_elements(self._files, 0, matrix_shape(shape)[0])
        return to_floats(elements, found.info.encoding).reshape(shape)


def unit_vector(values: Floats) -> Floats:
    unit: Floats = values / (np.linalg.norm(values) or 1.0)
    return unit


def _dense(weights: _Weights, options: _Dense) -> Transform:
    shape = options.out_features, options.in_features
    matrix = weights.read("linear.weight", shape)
    bias = weights.read("linear.bias", shape[:1], True)
    activation = ACTIVATIONS[options.activation_function.rpartition(".")[2]]
    if not options.use_residual:
        return lambda values: activation(matrix @ values + bias)
    if shape[0] == shape[1]:
        return lambda values: activation(matrix @ values + bias) + values
    bypass = weights.read("residual.weight", shape)
    return lambda values: activation(matrix @ values + bias) + bypass @ values


def _layer_norm(weights: _Weights, width: int) -> Transform:
    scale, bias = weights.read("norm.weight", (width,)), weights.read("norm.bias", (width,))
    return lambda values: (values - values.mean()) / np.sqrt(values.var() + 1e-5) * scale + bias
