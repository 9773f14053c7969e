"""Configs as people have them: other spellings, left-out keys, and mistakes."""

import numpy as np
import pytest
import transformers

from numadeck.architectures.config import Config
from numadeck.architectures.mapping import implied_tensors
from numadeck.architectures.registry import FAMILIES, resolve, supported_architectures
from numadeck.errors import CheckpointError, UnsupportedModelError
from numadeck.runtime.sequences import Extent, keys_survive
from numadeck.settings import WeightLayout
from tests.architectures.helpers import Warnings, mapped, without
from tests.support.running import ONE_SHARD, run_logits
from tests.support.tiny_cases import FAMILY_CASES, TRAINED_LENGTH, sampled
from tests.support.tiny_models import tiny_model, tiny_tokens


def spec_of(config):
    return resolve(Config(config)).family.describe(Config(config))


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
@pytest.mark.parametrize("name", ["llama-linear", "llama-yarn", "llama-llama3", "phi3-longrope"])
def test_transformers_4_spelling_gives_identical_logits(name, type_key):
    model, tokens = tiny_model(name), tiny_tokens(24)
    scaling = model.config["rope_parameters"]
    old = without(model.config, "rope_parameters", "dtype") | {"torch_dtype": "float32"}
    top_level = ("rope_theta", "partial_rotary_factor")
    old |= {key: scaling[key] for key in top_level if key in scaling}
    old["rope_scaling"] = without(scaling, "rope_type", *top_level) | {
        type_key: scaling["rope_type"]
    }
    logits = [run_logits(each.path, tokens, **ONE_SHARD) for each in (model, model.variant(old))]
    assert np.array_equal(*logits)


def test_transformers_4_spelling_of_gemma():
    config = tiny_model("gemma3").config
    old = without(config, "rope_parameters", "layer_types", "_sliding_window_pattern") | {
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 2,
    }
    assert spec_of(old) == spec_of(config)


@pytest.mark.parametrize(
    "model_type", [case.model_type for case in FAMILY_CASES.values() if not case.layout]
)
def test_left_out_keys_take_the_defaults_of_transformers(model_type):
    # With their defaults alone, these describe no model.
    indexer = {"n_heads": 4, "kv_heads": 1, "head_dim": 256, "budget": 64, "compress_ratio": 4}
    needed = {
        "glm4_moe": {"head_dim": 128},
        "qwen4_exp_text": {f"indexer_{key}": value for key, value in indexer.items()},
    }.get(model_type, {})
    spelled_out = transformers.AutoConfig.for_model(model_type, **needed).to_dict()
    assert spec_of({"model_type": model_type, **needed}) == spec_of(spelled_out)


@pytest.mark.parametrize(
    ("name", "dropped", "added"),
    [
        ("qwen", ("hidden_size", "num_attention_heads"), {"n_embd": 72, "n_head": 6}),
        (
            "qwen",
            ("intermediate_size", "num_hidden_layers"),
            {"ffn_hidden_size": 200, "n_layer": 2},
        ),
        ("bloom", ("hidden_size", "n_head"), {"n_embed": 72, "num_attention_heads": 6}),
        ("qwen3_moe", ("num_experts", "num_local_experts"), {"num_local_experts": 5}),
        ("qwen3_moe", ("num_experts", "num_local_experts"), {"num_experts": 5}),
        ("qwen2-window", ("layer_types",), {}),
        ("qwen2_moe-mixed", ("layer_types",), {}),
        # Settings that another one switches off.
        ("qwen2", ("layer_types",), {"sliding_window": 4, "max_window_layers": 0}),
        ("falcon", (), {"num_kv_heads": 3}),
        ("chatglm-ungrouped", (), {"multi_query_group_num": 3}),
    ],
)
def test_other_spellings_describe_the_same_layers(name, dropped, added):
    config = tiny_model(name).config
    assert spec_of(without(config, *dropped) | added).layers == spec_of(config).layers


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"rope_parameters": {"rope_type": "spiral"}}, "rope scaling 'spiral'"),
        ("llama", {"hidden_act": "mish"}, "activation 'mish'"),
        ("qwen", {"visual": {"layers": 2}}, "vision variant of QWen"),
        ("chatglm", {"vision_config": {}}, "vision variant of ChatGLM"),
        ("chatglm", {"position_encoding_2d": True}, "ChatGLM-1"),
        ("chatglm", {"quantization_bit": 4}, "quantization_bit"),
        ("chatglm", {"pre_seq_len": 8}, "prefix tuning"),
        ("gemma3", {"use_bidirectional_attention": True}, "bidirectional"),
        ("qwen2", {"is_causal": False}, "bidirectional"),
        ("gpt2", {"is_causal": False}, "bidirectional"),
        ("qwen2", {"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "by layer type"),
        ("qwen2", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
    ],
)
def test_unsupported_features_are_refused_by_name(name, changes, message):
    with pytest.raises(UnsupportedModelError, match=message):
        implied_tensors(tiny_model(name).config | changes)


@pytest.mark.parametrize("name", sampled(FAMILY_CASES))
def test_no_bad_value_escapes_as_another_error(name):
    config, refused = tiny_model(name).config, 0
    for key in config:
        for value in (None, 0, -1, 1, 7, 1e30, 10**12, float("nan"), "text", [], [1], {"a": 1}):
            try:
                implied_tensors(config | {key: value})
            except CheckpointError:
                refused += 1
    assert refused > 20


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ("llama", {"num_key_value_heads": 4}, "6 heads cannot share 4"),
        ("llama", {"head_dim": 13}, "would cover 13"),
        ("mixtral", {"num_experts_per_tok": 6}, "takes 6 of only 5"),
    ],
)
def test_a_wrong_value_is_named(name, changes, message):
    with pytest.raises(CheckpointError, match=message):
        implied_tensors(tiny_model(name).config | changes)


def test_the_first_supported_architecture_wins():
    config = {"architectures": ["Novel", "Qwen2Model", "LlamaForCausalLM"], "model_type": "bloom"}
    assert resolve(Config(config)).architecture == "Qwen2Model"


def test_model_type_serves_an_unknown_architecture_with_a_warning():
    model, warnings = tiny_model(), Warnings()
    renamed = model.variant(model.config | {"architectures": ["TunedForCausalLM"]})
    assert mapped(renamed, monitor=warnings).summary.family == "Llama"
    assert "TunedForCausalLM" in warnings.messages[0]


def test_a_rope_scaling_that_hides_the_stated_base_gets_a_warning():
    model = tiny_model("llama-linear")
    config = model.config | {"rope_scaling": {"type": "linear", "factor": 2.0}}
    for added, base, count in (({}, 10_000, 1), ({"rope_theta": 500}, 500, 0)):
        warnings = Warnings()
        assert mapped(model.variant(config | added), monitor=warnings).program.ropes[0].base == base
        assert ["rope_theta" in message for message in warnings.messages] == [True] * count


def test_mixtral_has_its_window_in_every_layer_whatever_layer_types_says():
    kinds = ["sliding_attention", "full_attention"]
    model, tokens = tiny_model("mixtral", sliding_window=5), tiny_tokens(24)
    typed = model.variant(model.config | {"layer_types": kinds})
    assert np.abs(run_logits(typed.path, tokens, **ONE_SHARD) - model.logits(tokens)).max() < 1e-3


def test_an_unknown_name_gets_one_line_with_the_nearest():
    with pytest.raises(UnsupportedModelError, match="Qwen9MoeForCausalLM") as raised:
        implied_tensors({"architectures": ["Qwen9MoeForCausalLM"], "model_type": "qwen9_moe"})
    named = [name for name in supported_architectures() if name in raised.value.remedy]
    assert "Qwen3MoeForCausalLM" in named
    assert len(named) <= 3


def test_baichuan_uses_rope_at_the_width_of_7b():
    config = {"architectures": ["BaichuanForCausalLM"], "num_attention_heads": 32}
    small, large = (spec_of(config | {"hidden_size": size}) for size in (4096, 5120))
    assert (small.layers[0].attention.alibi, large.layers[0].attention.rope) == (None, None)


def test_default_layouts():
    both = {"Llama", "QWen", "Qwen2", "Qwen2Moe", "ChatGLM", "Baichuan", "Mixtral", "DeepseekV3"}
    for family in FAMILIES:
        layers = family.name in both | {"Bloom", "Falcon"} or None
        assert family.layout == WeightLayout(layers, family.name in both or None, pad_4bit=layers)
    assert mapped(tiny_model("bloom")).program.layout.transpose_layers


def test_angles_stay_exact_far_into_a_sequence():
    rope, position = mapped(tiny_model()).program.ropes[0], 1_000_003
    turns = position / 10000 ** (np.arange(6, dtype=np.longdouble) / 6)
    table = rope.angles(position, position + 1, position + 1, 1)[0]
    assert np.abs(table - [*np.cos(turns), *np.sin(turns), 1]).max() < 1e-6


def test_stored_rope_factors_divide_the_frequencies():
    model, tokens = tiny_model("llama-linear"), tiny_tokens(24)
    config = model.config | {"rope_parameters": {"rope_theta": 500}, "rope_freq_factors": [3] * 6}
    logits = run_logits(model.variant(config).path, tokens, **ONE_SHARD)
    assert np.abs(logits - model.logits(tokens)).max() < 1e-3


def test_scaling_extends_the_context():
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert spec_of({"model_type": "qwen2", "rope_scaling": scaling}).max_context == 131072


@pytest.mark.parametrize(
    ("name", "decoding_across", "prompt_across", "next_prompt"),
    [
        ("llama-yarn", True, True, True),
        ("llama-dynamic", True, False, False),
        ("phi3-longrope", False, False, True),
        ("qwen-long", True, False, True),
    ],
)
def test_when_cached_keys_survive(name, decoding_across, prompt_across, next_prompt):
    ropes, edge = mapped(tiny_model(name)).program.ropes, TRAINED_LENGTH

    def survive_prompt(before, length):
        return keys_survive(ropes, before, Extent(length, length), is_own=False)

    assert survive_prompt(Extent(5, 3), edge)
    assert keys_survive(ropes, Extent(edge, 3), Extent(edge + 1, 3), is_own=True) == decoding_across
    assert survive_prompt(Extent(edge, 3), edge + 1) == prompt_across
    assert survive_prompt(Extent(edge + 4, edge + 2), edge + 6) == next_prompt
