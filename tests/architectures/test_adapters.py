"""LoRA adapters against peft, which applies them without merging."""

import copy
import json
import shutil
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from gguf import GGMLQuantizationType

import numadeck
from numadeck.loading.inspection import inspect_model
from numadeck.monitor import Monitor
from tests.checkpoints.conftest import hub  # noqa: F401 (a fixture)
from tests.checkpoints.gguf_files import write_gguf
from tests.support.tiny_models import new_folder, tiny_model, tiny_tokens, write_tokenizer

TOKENS = tiny_tokens(20)
EXACT = {"device": "cpu", "quant": "fp32", "threads": 1}
ENDS = ["embed_tokens", "lm_head"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@torch.no_grad()
def trained(model, base=None, **options):
    """A saved adapter whose every parameter matters, and peft's logits with it."""
    options = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | options
    adapted = peft.get_peft_model(copy.deepcopy(model.reference), peft.LoraConfig(**options))
    generator, folder = torch.Generator().manual_seed(0), new_folder()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter += 0.08 * torch.randn(parameter.shape, generator=generator)
    adapted.peft_config["default"].base_model_name_or_path = str(base or model.path)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return folder, adapted.eval()(torch.tensor([TOKENS])).logits[0].numpy()


def logits(model, **settings):
    with numadeck.load(model, **EXACT | settings) as loaded:
        return loaded.logits(TOKENS)


def edited(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("llama", {"use_rslora": True, "use_dora": True}),
        ("llama", {"rank_pattern": {"q_proj": 7}, "alpha_pattern": {"layers.1.mlp.up_proj": 11}}),
        ("llama", {"target_modules": ENDS, "modules_to_save": ["input_layernorm"]}),
        ("llama-biased", {"bias": "all"}),
        ("llama-tied", {"target_modules": ENDS[:1]}),
        ("llama-tied", {"target_modules": ENDS[1:]}),
        ("llama-tied", {"target_modules": ENDS, "ensure_weight_tying": True}),
        ("llama-tied", {"modules_to_save": ENDS[:1]}),
        ("llama-tied", {"modules_to_save": ENDS[:1], "ensure_weight_tying": True}),
        ("gpt2", {}),
        ("phi3", {}),
        ("qwen3_5", {}),
        ("gemma3-vision", {}),
        ("deepseek_v3", {"target_modules": ["q_b_proj", "kv_b_proj"]}),
    ],
    ids=str,
)
def test_an_adapter_matches_peft(name, options):
    model = tiny_model(name)
    adapter, expected = trained(model, **options)
    assert np.abs(expected - model.logits(TOKENS)).max() > 0.05
    assert np.abs(logits(model.path, adapter=adapter) - expected).max() < 1e-3


@pytest.mark.parametrize("settings", [{"backend": "torch"}, {"nodes": (0, 0), "threads": 2}])
def test_an_adapter_finds_its_base(settings):
    adapter, expected = trained(tiny_model())
    assert np.abs(logits(adapter, **settings) - expected).max() < 1e-3


def test_an_adapter_on_the_hub_finds_its_base_there(hub):  # noqa: F811
    model = tiny_model()
    adapter, expected = trained(model, "acme/base")
    shutil.copytree(model.path, hub.root / "acme/base")
    shutil.copytree(adapter, hub.root / "acme/tuned")
    assert np.abs(logits("acme/tuned") - expected).max() < 1e-3


@pytest.mark.parametrize("fused", [False, True])
def test_rows_that_gguf_rearranges_get_their_own_updates(tmp_path, fused):
    model = tiny_model()
    adapter, expected = trained(model, use_dora=True)
    path = write_gguf(tmp_path / "a.gguf", model.config, model.tensors, fused=fused)
    assert np.abs(logits(path, adapter=adapter) - expected).max() < 1e-3


def test_quantized_blocks_are_kept_only_where_nothing_is_added(tmp_path):
    model = tiny_model(hidden_size=96, intermediate_size=64)
    adapter, _ = trained(model, target_modules=["up_proj"])
    kind = {"kind": lambda name: GGMLQuantizationType.Q4_0}
    path = write_gguf(tmp_path / "a.gguf", model.config, model.tensors, **kind)
    kept, exact = logits(path, adapter=adapter, quant="auto"), logits(path, adapter=adapter)
    assert np.abs(kept - exact).mean() < 0.2 * np.abs(logits(path) - exact).mean()


def test_a_classifier_trained_on_a_language_model_brings_its_head():
    base, classifier = tiny_model(), tiny_model(task="classify", num_labels=3)
    reference = copy.deepcopy(classifier.reference)
    reference.model.load_state_dict(base.reference.model.state_dict())
    adapter, expected = trained(replace(base, reference=reference), task_type="SEQ_CLS")
    with numadeck.load(adapter, **EXACT) as loaded:
        np.testing.assert_allclose([s.logit for s in loaded.classify(TOKENS)], expected, atol=1e-3)


def test_a_tokenizer_saved_with_the_adapter_is_used():
    adapter, _ = trained(tiny_model())
    write_tokenizer(adapter)
    with numadeck.load(adapter, **EXACT) as loaded:
        assert loaded.tokenize("<|im_end|>") == [258]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"peft_type": "IA3"}, "the method IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"a_later_invention": True}, "a_later_invention"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "nested repeats"),
        ({"alpha_pattern": {"(": 1}}, "unusable"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"use_dora": True}, "only part of"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "/no/such/base"}, "/no/such/base does not exist"),
    ],
    ids=str,
)
def test_what_cannot_be_merged_is_refused_by_name(changes, complaint):
    adapter = edited(trained(tiny_model())[0], **changes)
    with pytest.raises(numadeck.CheckpointError, match=complaint) as caught:
        inspect_model(str(adapter), "auto", Monitor())
    assert caught.value.remedy


@pytest.mark.parametrize(
    ("other", "complaint"), [("mistral", r"q_proj is \[72, 72\], not"), ("phi3", "has no")]
)
def test_an_adapter_of_another_model_names_its_own(other, complaint):
    adapter, _ = trained(tiny_model(), "acme/base", target_modules=["q_proj"])
    with pytest.raises(numadeck.CheckpointError, match=f"{complaint}.*acme/base"):
        logits(tiny_model(other).path, adapter=adapter)
