"""Compiles every kernel that models of real sizes launch, for a GPU that need not be here.

Run as a module with a capability, such as 90, and optionally a share such as 1/4 of the rarer
variants. It prints a JSON list with each kernel's registers, spills and shared memory.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from numadeck.backends.torch.spanwise import Spanwise
from numadeck.formats import FORMATS
from numadeck.loading.random_weights import RandomCheckpoint
from tests.devices.running import request_for
from tests.devices.weightless import step_batch, weightless_network

ROWS = (1, 4, 40, 512)
_BASE = {"vocab_size": 128256, "num_hidden_layers": 1, "max_position_embeddings": 32768}


def _config(architecture, model_type, hidden, heads, kv_heads, **rest):
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return _BASE | sizes | {"architectures": [architecture], "model_type": model_type} | rest


DENSE = _config("LlamaForCausalLM", "llama", 4096, 32, 8, intermediate_size=14336)
EXPERTS = _config(
    *("Qwen3MoeForCausalLM", "qwen3_moe", 2048, 32, 4),
    head_dim=128, intermediate_size=6144, moe_intermediate_size=768,
    num_experts=128, num_experts_per_tok=8,
)  # fmt: skip
LATENT = _config(
    *("DeepseekV3ForCausalLM", "deepseek_v3", 7168, 128, 128),
    q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    intermediate_size=18432, moe_intermediate_size=2048, n_routed_experts=256, n_group=8,
    topk_group=4, num_experts_per_tok=8, n_shared_experts=1, first_k_dense_replace=0,
)  # fmt: skip
DELTA_NET = _config(
    *("Qwen3NextForCausalLM", "qwen3_next", 2048, 16, 2),
    head_dim=256, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"],
    intermediate_size=5120, moe_intermediate_size=512, shared_expert_intermediate_size=512,
    num_experts=512, num_experts_per_tok=10, linear_num_key_heads=16, linear_num_value_heads=32,
    linear_key_head_dim=128, linear_value_head_dim=128, linear_conv_kernel_dim=4,
)  # fmt: skip
SINKS = _config(
    *("GptOssForCausalLM", "gpt_oss", 2880, 64, 8),
    head_dim=64, intermediate_size=2880, num_local_experts=32, num_experts_per_tok=4,
    sliding_window=128, layer_types=["sliding_attention"],
)  # fmt: skip
ALIBI = _config("BloomForCausalLM", "bloom", 4096, 32, 32)
POOLED = _config(
    *("DeepseekV4ForCausalLM", "deepseek_v4", 4096, 64, 1),
    num_hidden_layers=2,
    layer_types=["compressed_sparse_attention", "heavily_compressed_attention"],
)
INDEXED = _config("GlmMoeDsaForCausalLM", "glm_moe_dsa", 6144, 64, 64)
BLOCKS = _config(
    *("MiniMaxM3VLForCausalLM", "minimax_m3_vl_text", 6144, 64, 4),
    layer_types=["indexed_attention"],
)
TAILED = _config(
    *("Qwen4ExpForCausalLM", "qwen4_exp_text", 2048, 16, 2),
    head_dim=256, layer_types=["full_attention"], partial_rotary_factor=0.25, indexer_n_heads=4,
    indexer_head_dim=128, indexer_budget=2048, indexer_compress_ratio=4,
)  # fmt: skip

# Between them these launch every kernel but those of sparse attention and act-order.
MAIN = [(EXPERTS, {"quant": "q4_0"}), (DELTA_NET, {"quant": "q4_0"})]
RARER = [
    (DENSE, {"quant": "q4_0"}),
    (DENSE, {"quant": "q8_0", "kv": "q8_0"}),
    (DENSE, {"quant": "q4_k", "dtype": "fp16"}),
    (DENSE, {"quant": "q4_0", "dtype": "fp32"}),
    (EXPERTS, {"quant": "bf16"}),
    (LATENT, {"quant": "q4_k"}),
    (SINKS, {"quant": "mxfp4"}),
    (ALIBI, {"quant": "bf16"}),
]

# Of these models only the sparse attention is compiled. The first launches all its kernels.
MAIN_SPARSE = (POOLED, {})
RARER_SPARSE = [(INDEXED, {}), (BLOCKS, {}), (TAILED, {}), (BLOCKS, {"kv": "q8_0"})]
# Only with all variants.
RAREST_SPARSE = [
    (config, choices)
    for config in (POOLED, INDEXED, BLOCKS, TAILED)
    for choices in ({"kv": "q8_0", "dtype": "fp16"}, {"dtype": "fp32"}, {"context": 32768})
]


class AbsentGpu:
    def __init__(self, capability):
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return self._target


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"registers": registers, "spilled": stack, "shared": kernel.metadata.shared}


def weightless(config, choices):
    checkpoint = RandomCheckpoint("shape", config, "generate")
    choices = {"dtype": "bf16", "context": 4096, "batch": 512} | choices
    request = request_for(checkpoint, on_kernels=True, **choices)
    return request, weightless_network(request)


def run_model(config, choices):
    request, model = weightless(config, choices)
    for rows in ROWS:
        hidden = model.run(model.prepare(step_batch(request, rows)), lambda: None)
        model.logits(hidden[:1])


def made_up_values(request, model, rows):
    values = model.prepare(step_batch(request, rows)).values
    for name, width in request.program.buffers.items():
        values[name] = torch.empty(rows, width, dtype=model.dtype, device="meta")
    return values


def run_sparse(config, choices, sizes):
    request, model = weightless(config, choices)
    for rows in sizes:
        values = made_up_values(request, model, rows)
        for each in model.loaded:
            if isinstance(each.plain[0], Spanwise):
                each.fused(values)


def run_act_order():
    from numadeck.backends.torch.kernels.products import Stack, reordered

    x = torch.empty(4, 4096, dtype=torch.bfloat16, device="meta")
    orders = torch.empty(8, 4096, dtype=torch.int32, device="meta")
    reordered(x, orders[0].long())
    reordered(x, orders, Stack(8, orders.new_empty(4, 2), 2))


def run_format(format):
    from numadeck.backends.torch.kernels.products import multiply
    from numadeck.backends.torch.kernels.rows import Ending
    from numadeck.backends.torch.planes import PlanarMatrix

    matrix = PlanarMatrix.empty(
        format, 8192, 4096, lambda *a, **k: torch.empty(*a, **k, device="meta"), None
    )
    gain = torch.empty(4096, device="meta")
    norm = SimpleNamespace(is_plain_rms=lambda width: True, weight=gain, epsilon=1e-5)
    for rows in ROWS:
        x = torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta")
        multiply(x, matrix, Ending(None, "silu", True), norm if rows == 1 else None)


def main(capability, share="1/1"):
    triton.runtime.driver.set_active(AbsentGpu(int(capability)))
    found, run = {}, JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in found:
            found[kernel.hash] = {"name": kernel.name, "case": case} | resources(kernel)

    JITFunction.run = compile_only
    place, count = map(int, share.split("/"))
    for config, choices in MAIN + RARER[place - 1 :: count]:
        case = f"{config['model_type']} {choices}"
        run_model(config, choices)
    rarest, sizes = (RAREST_SPARSE, ROWS) if count == 1 else ([], (1, 512))
    for config, choices in [MAIN_SPARSE, *RARER_SPARSE[place - 1 :: count], *rarest]:
        case = f"{config['model_type']} {choices}"
        run_sparse(config, choices, sizes)
    case = "act-order"
    run_act_order()
    for case in list(FORMATS)[place - 1 :: count]:
        run_format(case)
    print(json.dumps(list(found.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
