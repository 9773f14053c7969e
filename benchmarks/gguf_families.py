"""Converts a tiny random checkpoint of each family with llama.cpp's own converter, and compares
numadeck's results from the GGUF file with transformers' from the source.

usage: python -m benchmarks.gguf_families LLAMA_CPP_TREE [--only NAME ...] [--keep FOLDER]
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from numadeck.backends.solo import SoloSequence
from numadeck.errors import NumadeckError
from numadeck.loading.draft import own_draft
from numadeck.loading.inspection import inspect_model
from numadeck.monitor import Monitor
from numadeck.runtime.drafting.own_layer import Predictor
from tests.support.mxfp4 import deepseek_v4_in_mxfp4, gpt_oss_in_mxfp4
from tests.support.prediction import PREDICTING, with_prediction
from tests.support.running import TWO_SHARDS, load_backend, load_program, run_logits
from tests.support.tiny_cases import ENCODER_CASES, FAMILY_CASES, VOCABULARY
from tests.support.tiny_models import TinyModel, tiny_model, tiny_tokens

BOUND = 1e-3
# The converter's own Python, which brings its own gguf package. Tiny models have no vocabulary.
_CONVERT = """
import logging, pathlib, sys
tree, *folders = sys.argv[1:]
sys.path[:0] = [tree + "/gguf-py", tree]
import conversion, gguf, transformers
logging.disable(logging.CRITICAL)
known = transformers.AutoConfig.from_pretrained
for folder in map(pathlib.Path, folders):
    try:
        # transformers renames these families' layer types, which the converter does not expect.
        is_raw = folder.name.startswith(("qwen4_exp", "glm5_next"))
        transformers.AutoConfig.from_pretrained = None if is_raw else known
        config = conversion.ModelBase.load_hparams(folder, False)
        name = conversion.get_model_architecture(config, conversion.ModelType.TEXT)
        model = conversion.get_model_class(name)
        model.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
        model.no_mtp = not folder.name.endswith("-mtp")
        model(folder, gguf.LlamaFileType.ALL_F32, folder.with_suffix(".gguf")).write()
    except Exception as error:
        print(f"{folder.name}: the converter raised {error!r:.200}")
"""


@dataclass(frozen=True)
class Source:
    case: str
    # GGUF has no key for some settings, so these are as in every release of the family.
    changes: dict[str, Any] = field(default_factory=dict)
    # The converter reads configs as they are published, and not as transformers saves them.
    published: dict[str, Any] = field(default_factory=dict)
    architecture: str | None = None
    build: Callable[..., TinyModel] | None = None

    def write(self, folder: Path) -> TinyModel:
        task = "embed" if self.case in ENCODER_CASES else "generate"
        options = {"tokenizer": True, "task": task, **self.changes}
        model = self.build(**options) if self.build else tiny_model(self.case, **options)
        config = model.config
        config.get("text_config", config).update(self.published)
        config["architectures"] = [self.architecture or config["architectures"][0]]
        shutil.copytree(model.variant(config).path, folder)
        return model


def _predicting(name: str, tokenizer: bool, task: str, **changes: Any) -> TinyModel:
    return with_prediction(name, json.dumps(changes))[0]


_INDEXED = {"sparse_num_index_heads": 2, "sparse_index_dim": 12, "sparse_topk_blocks": 3}
_INDEXED |= {"sparse_block_size": 4, "sparse_local_block": 1, "sparse_attention_freq": [0, 1]}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 32.0}
_YARN |= {"original_max_position_embeddings": 16}
_GEMMA3 = {"query_pre_attn_scalar": 20, "num_hidden_layers": 7, "sliding_window_pattern": 6}
_GEMMA3 |= {"vocab_size": 259}  # The converter cuts the embedding to the tokenizer's size.
_GEMMA4 = {"vocab_size": 259, "vocab_size_per_layer_input": 259}
_MAMBA = {"mamba_head_dim": 64, "n_groups": 2, "expand": 2}
_HASHED = {"layer_types": None, "compress_rates": None, "compress_ratios": [0, 4, 128]}
_V4 = {"num_hash_layers": 1, "qk_rope_head_dim": 10, "compress_ratios": [0, 4, 128]}
_V4 |= {"rope_parameters": None, "rope_scaling": _YARN | {"rope_theta": None}}
_KDA = {"head_dim": 14, "num_heads": 6, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
_ATTENDING = ["linear_attention", "full_attention", "full_attention"]

# The converter recurses for ever on a Baichuan.
SOURCES = {name: Source(name) for name in FAMILY_CASES if name != "baichuan"} | {
    "llama-llama3": Source("llama-llama3"),
    "llama-yarn": Source("llama-yarn"),
    "mistral": Source("mistral", {"sliding_window": None}),
    "falcon": Source("falcon", {"ffn_hidden_size": 288}, {"num_kv_heads": 1}),
    "falcon-grouped": Source("falcon-grouped", {"ffn_hidden_size": 288}),
    "phi3-longrope": Source("phi3-longrope"),
    "gpt2": Source("gpt2", {"n_inner": None}, {"n_ctx": 512}),
    "gemma3": Source("gemma3", _GEMMA3),
    "smollm3": Source(
        "smollm3",
        {"num_hidden_layers": 5, "no_rope_layer_interval": 4, "use_sliding_window": False},
    ),
    "ministral3": Source(
        "ministral3",
        {
            "rope_parameters": _YARN
            | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
        },
    ),
    "deepseek_v3": Source(
        "deepseek_v3",
        {"rms_norm_eps": 1e-6, "rope_parameters": _YARN | {"mscale": 0.8, "mscale_all_dim": 0.8}},
    ),
    "deepseek_v3-plain": Source("deepseek_v3-plain", {"rope_interleave": True}),
    "gemma4": Source("gemma4", _GEMMA4),
    "gemma4-experts": Source("gemma4-experts", _GEMMA4),
    "gemma4_unified": Source(
        "gemma4_unified", _GEMMA4, architecture="Gemma4UnifiedForConditionalGeneration"
    ),
    "gpt_oss": Source("gpt_oss", {"swiglu_limit": 7.0}),
    "gpt_oss-mxfp4": Source("gpt_oss", {"swiglu_limit": 7.0}, build=gpt_oss_in_mxfp4),
    "minimax_m3": Source(
        "minimax_m3",
        {"swiglu_limit": 7.0, "shared_intermediate_size": 100},
        {
            "n_shared_experts": 1,
            "sparse_attention_config": _INDEXED,
            "moe_layer_freq": [0, 1],
            "rotary_dim": 10,
        },
    ),
    "laguna": Source(
        "laguna",
        {
            "moe_router_logit_softcapping": 0.0,
            "layer_types": ["full_attention", "sliding_attention"],
        },
    ),
    "laguna-by-value": Source(
        "laguna-by-value",
        {
            "moe_router_logit_softcapping": 0.0,
            "layer_types": ["full_attention", "sliding_attention"],
        },
    ),
    "lfm2": Source("lfm2", {"conv_bias": False}),
    "nemotron_h": Source("nemotron_h", _MAMBA | {"hybrid_override_pattern": "ME*EM"}),
    "nemotron_h-dense": Source("nemotron_h", _MAMBA | {"hybrid_override_pattern": "M-*-M"}),
    "nemotron_h-latent": Source(
        "nemotron_h", _MAMBA | {"hybrid_override_pattern": "ME*EM", "moe_latent_size": 28}
    ),
    "glm5_next": Source(
        "glm5_next",
        {"linear_num_heads": 6},
        {
            "linear_attn_config": _KDA,
            "mla_use_nope": True,
            "first_k_dense_replace": 1,
            "layer_types": _ATTENDING,
        },
    ),
    "qwen4_exp": Source(
        "qwen4_exp", {}, {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    ),
    # The converter rounds fp8 to q8_0.
    "deepseek_v4": Source(
        "deepseek_v4", _HASHED, _V4, build=partial(deepseek_v4_in_mxfp4, with_fp8=False)
    ),
    "bert": Source("bert"),
    "xlm-roberta": Source("xlm-roberta"),
}
# The converter leaves out DeepSeek's MTP layers.
SOURCES |= {
    f"{name}-mtp": replace(SOURCES[name], build=partial(_predicting, name))
    for name in PREDICTING
    if "deepseek" not in name
}


def prediction_difference(source: Path, converted: Path) -> float:
    """The tests compare the source's MTP layer with transformers'."""
    rows = []
    for path in (source, converted):
        inspection = inspect_model(str(path), "auto", Monitor())
        draft = own_draft(inspection.checkpoint, inspection.mapped)
        assert draft.prediction is not None
        states = np.random.default_rng(0).normal(size=(9, 400)).astype(np.float32)
        with (
            load_backend(path) as target,
            closing(load_program(draft.checkpoint, draft.program)) as own,
        ):
            inputs = Predictor(draft.prediction, draft.checkpoint, own, target).start(
                [*range(9)], states
            )
            rows.append(SoloSequence(own).forward(inputs, hidden=True).hidden)
    return float(np.abs(np.subtract(*rows)).max())


def difference(model: TinyModel, path: Path, is_encoder: bool) -> float:
    tokens = [token % (VOCABULARY - 8) for token in tiny_tokens(140)]
    if is_encoder:
        tokens = [max(token, 2) for token in tokens]  # XLM-RoBERTa's 1 is padding.
        with load_backend(path, context=140, **TWO_SHARDS) as backend:
            hidden = SoloSequence(backend).forward(tokens, hidden=True).hidden
        return float(np.abs(hidden - model.hidden(tokens)).max())
    logits = run_logits(path, tokens, 137, context=140, **TWO_SHARDS)
    return float(np.abs(logits - model.logits(tokens, 137)).max())


def compare(tree: Path, names: list[str], folder: Path) -> int:
    """Prints a line for each source, and returns how many differ."""
    models = {name: SOURCES[name].write(folder / name) for name in names}
    folders = [str(folder / name) for name in names]
    subprocess.run(
        [sys.executable, "-c", _CONVERT, tree, *folders], check=True, stderr=subprocess.DEVNULL
    )
    failures = 0
    for name, model in models.items():
        try:
            found = difference(model, folder / f"{name}.gguf", SOURCES[name].case in ENCODER_CASES)
            if name.endswith("-mtp"):
                found = max(found, prediction_difference(model.path, folder / f"{name}.gguf"))
            print(f"{name:22} {found:.1e}{'' if found < BOUND else '  differs'}")
            failures += not found < BOUND
        except NumadeckError as error:
            print(f"{name:22} {error.cause}")
            failures += 1
    print(f"{len(names) - failures} of {len(names)} are within {BOUND}.")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path)
    parser.add_argument("--only", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--keep", type=Path, help="a new folder in which the files stay")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        sys.exit(compare(arguments.tree.resolve(), arguments.only, folder) > 0)


if __name__ == "__main__":
    main()
