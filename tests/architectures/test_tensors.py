"""Tensors as people have them: packed or not, with extras, or not matching their config."""

import msgspec
import numpy as np
import pytest
import torch

from numadeck.architectures.mapping import implied_tensors, map_checkpoint
from numadeck.architectures.reading import read_weight
from numadeck.architectures.summary import TensorRow
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.errors import CheckpointError, NumericError
from numadeck.monitor import Monitor
from tests.architectures.helpers import Warnings, headers_only, mapped, without
from tests.support.running import EXECUTORS, ONE_SHARD, run_logits
from tests.support.tiny_models import tiny_model, tiny_tokens

TOKENS = tiny_tokens(9)
PACKED = {
    "self_attn.qkv_proj": {"self_attn.q_proj": 72, "self_attn.k_proj": 24, "self_attn.v_proj": 24},
    "mlp.gate_up_proj": {"mlp.gate_proj": 100, "mlp.up_proj": 100},
}


def assert_matches(model, oracle=None):
    logits = run_logits(model.path, TOKENS, **ONE_SHARD)
    assert np.abs(logits - (oracle or model).logits(TOKENS)).max() < 1e-3


def packed_names():
    for prefix in ("model.layers.0", "model.layers.1"):
        for packed, parts in PACKED.items():
            rows = {f"{prefix}.{part}.weight": count for part, count in parts.items()}
            yield f"{prefix}.{packed}.weight", rows


def test_a_family_with_separate_parts_reads_them_packed():
    model = tiny_model("llama")
    tensors = model.tensors
    for packed, parts in packed_names():
        tensors[packed] = torch.cat([tensors.pop(part) for part in parts])
    assert_matches(model.variant(tensors=tensors))


def test_a_packed_family_reads_separate_parts():
    model = tiny_model("phi3")
    tensors = model.tensors
    for packed, parts in packed_names():
        tensors.update(zip(parts, tensors.pop(packed).split(list(parts.values())), strict=True))
    assert_matches(model.variant(tensors=tensors))


@pytest.mark.parametrize("name", ["mixtral", "qwen2_moe", "granitemoe", "deepseek_v3"])
def test_experts_load_as_transformers_holds_them_in_memory(name):
    model = tiny_model(name)
    tensors = model.reference.state_dict()
    fused = model.variant(tensors=tensors)
    assert mapped(fused).summary.expert_storage == "fused"
    assert_matches(fused)


@pytest.mark.parametrize("name", ["bloom", "gpt2"])
def test_the_base_prefix_may_be_left_out(name):
    model = tiny_model(name)
    tensors = {key.removeprefix("transformer."): value for key, value in model.tensors.items()}
    assert_matches(model.variant(tensors=tensors))


def test_all_problems_are_listed_together():
    model = tiny_model()
    tensors = without(model.tensors, "model.norm.weight", "model.layers.1.mlp.up_proj.weight")
    tensors["model.layers.0.mlp.up_proj.mystery_scale"] = torch.ones(1)
    tensors["lm_head.weight"] = torch.ones(5, 72)
    with pytest.raises(CheckpointError) as raised:
        mapped(model.variant(tensors=tensors))
    assert raised.value.cause.splitlines()[1:] == [
        "Missing: model.layers.1.mlp.up_proj.weight; model.norm.weight.",
        "Unexpected: model.layers.0.mlp.up_proj.mystery_scale.",
        "Misshapen: lm_head.weight is [5, 72], not [267, 72].",
    ]


def test_thousands_of_problems_make_a_readable_message():
    config = {"model_type": "deepseek_v3"}
    shapes = {name: shape for name, shape in implied_tensors(config).items() if "up_" not in name}
    with pytest.raises(
        CheckpointError, match=r"experts.0.up_proj.weight and 14,847 like it"
    ) as raised:
        map_checkpoint(headers_only(config, shapes))
    assert len(str(raised.value)) < 1000


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("gpt2", "transformer.h.1.attn.bias"),
        ("gpt2", "transformer.h.1.attn.masked_bias"),
        ("deepseek_v3", "model.layers.2.eh_proj.weight"),
    ],
)
def test_harmless_tensors_are_shown_as_skipped(name, extra):
    model = tiny_model(name)
    rows = mapped(model.variant(tensors=model.tensors | {extra: torch.ones(3)})).tensors
    assert rows[-1] == TensorRow(extra, (3,), "fp32", (), ())


def test_layers_beyond_the_config_are_refused():
    model = tiny_model()
    with pytest.raises(CheckpointError, match=r"Unexpected: model\.layers\.1\."):
        mapped(model.variant(model.config | {"num_hidden_layers": 1}))


def test_a_stored_head_wins_over_a_config_that_ties_it():
    model, warnings = tiny_model(), Warnings()
    contradicting = model.variant(model.config | {"tie_word_embeddings": True})
    mapped(contradicting, monitor=warnings)
    assert "lm_head.weight" in warnings.messages[0]
    assert_matches(contradicting)


def test_a_tied_model_may_store_only_its_head():
    model = tiny_model("llama-tied")
    tensors = model.tensors
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    only_head = model.variant(tensors=tensors)
    assert "embedding" not in {weight.role for weight in mapped(only_head).program.weights}
    assert_matches(only_head)


def test_contradicted_biases_are_left_out_with_a_warning():
    model = tiny_model()
    stray = {"model.layers.0.mlp.up_proj.bias": torch.ones(100)}
    for variant, module in (
        (model.variant(model.config | {"attention_bias": True}), "self_attn.q_proj"),
        (model.variant(tensors=model.tensors | stray), "mlp.up_proj"),
    ):
        warnings = Warnings()
        mapped(variant, monitor=warnings)
        assert module in warnings.messages[0]
        assert_matches(variant)


def test_one_absent_bias_is_missing():
    model, name = tiny_model("qwen2"), "model.layers.0.self_attn.k_proj.bias"
    with pytest.raises(CheckpointError, match=f"Missing: {name}"):
        mapped(model.variant(tensors=without(model.tensors, name)))


@pytest.mark.parametrize("name", ["falcon-grouped", "gpt2", "deepseek_v3", "granitemoe"])
def test_weights_read_in_pieces_equal_the_whole(name):
    checkpoint = open_checkpoint(str(tiny_model(name).path), Monitor())
    for weight in map_checkpoint(checkpoint).program.weights:
        item, rows = weight.count - 1, weight.rows
        whole = read_weight(checkpoint, weight, item)
        pieces = [
            read_weight(checkpoint, weight, item, at, min(at + 7, rows)) for at in range(0, rows, 7)
        ]
        assert whole.shape == (rows, weight.columns)
        assert np.array_equal(np.concatenate(pieces), whole)


@pytest.mark.parametrize("executor", ["native", "torch"])
@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("gpt2", "transformer.h.1.attn.c_attn.weight"),
        ("gemma3", "model.layers.0.self_attn.k_norm.weight"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w2.weight"),
    ],
)
def test_a_weight_that_is_not_finite_is_named(name, tensor, executor):
    model = tiny_model(name)
    tensors = model.tensors
    tensors[tensor].view(-1)[5] = torch.nan
    with pytest.raises(NumericError, match=tensor):
        run_logits(model.variant(tensors=tensors).path, TOKENS, **EXECUTORS[executor])


def test_the_summary_of_deepseek_has_its_published_sizes():
    config = {"architectures": ["DeepseekV3ForCausalLM"]}
    model = map_checkpoint(headers_only(config, implied_tensors(config)))
    summary = model.summary
    assert (summary.parameters // 10**9, summary.active_parameters // 10**9) == (671, 37)
    assert (summary.layers, summary.heads, summary.experts, summary.active_experts) == (
        61,
        128,
        256,
        8,
    )
    assert summary.expert_storage == "one by one"
    assert model.program.attentions[0].key_width == 576
    assert msgspec.json.decode(msgspec.json.encode(summary), type=type(summary)) == summary


def test_the_table_shows_the_parts_of_a_packed_tensor():
    model = tiny_model("baichuan")
    rows = {row.tensor: row for row in mapped(model).tensors}
    assert rows.keys() == model.tensors.keys()
    packed = rows["model.layers.1.self_attn.W_pack.weight"]
    assert (packed.shape, packed.roles) == ((216, 72), ("query", "key", "value"))
    assert packed.weights == ("layers.1.query", "layers.1.key", "layers.1.value")
