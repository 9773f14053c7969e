import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from numadeck.architectures.mapping import map_checkpoint
from tests.checkpoints.samples import (
    Recorder,
    assert_holds,
    opened,
    refusal,
    sample_tensors,
    write_json,
    write_model,
    write_shards,
)
from tests.support.running import run_logits
from tests.support.tiny_models import tiny_model, tiny_tokens

OLD = sample_tensors()
NEW = {name: tensor + 1 for name, tensor in OLD.items()}
INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00004.safetensors"


def test_of_a_single_file_and_shards_the_named_one_wins(tmp_path):
    save_file(OLD, write_shards(tmp_path, NEW) / "model.safetensors")
    for name, tensors in (("model.safetensors", OLD), (INDEX, NEW), (SHARD, NEW)):
        assert_holds(checkpoint := opened(tmp_path / name), tensors)
        assert not checkpoint.warnings
    for name in ("", "config.json"):
        assert_holds(checkpoint := opened(tmp_path / name), OLD)
        assert "model-00001-of-00004.safetensors" in checkpoint.warnings[0]


def test_the_config_may_name_the_weights(tmp_path):
    save_file(
        NEW, write_model(tmp_path, transformers_weights="new.safetensors") / "new.safetensors"
    )
    assert_holds(opened(tmp_path), NEW)
    assert "transformers_weights" in refusal(write_model(tmp_path, transformers_weights="../a"))


def test_a_stale_index_is_said(tmp_path):
    write_json(write_model(tmp_path) / INDEX, {"weight_map": {"matrix": "gone.safetensors"}})
    assert "stale index" in opened(tmp_path).warnings[0]
    stale = (tmp_path / INDEX).read_bytes()
    (write_shards(tmp_path, NEW) / INDEX).write_bytes(stale)
    assert "stale index" in refusal(tmp_path)
    assert_holds(opened(tmp_path / SHARD), NEW)


def test_shards_of_an_earlier_save_are_said(tmp_path):
    write_shards(tmp_path, {"matrix": OLD["matrix"]})
    assert_holds(checkpoint := opened(write_shards(tmp_path, NEW)), NEW)
    assert "model-00001-of-00001.safetensors" in checkpoint.warnings[0]


def test_twins_in_other_formats_are_no_rivals(tmp_path):
    torch.save(OLD, write_shards(tmp_path, OLD) / "pytorch_model.bin")
    save_file(OLD, tmp_path / "consolidated.safetensors")
    assert not opened(tmp_path).warnings


def test_an_adapter_beside_its_base_is_never_dropped_silently():
    folder = tiny_model().variant().path
    write_json(folder / "adapter_config.json", {"peft_type": "LORA"})
    save_file(OLD, folder / "adapter_model.safetensors")
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        assert "LoRA adapter, not a whole model" in refusal(folder / name)
    map_checkpoint(opened(folder), monitor=(monitor := Recorder()))
    assert "LoRA adapter, which is not applied" in monitor.warnings[0]
    assert not opened(folder / "model.safetensors").warnings


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp._orig_mod."),
        lambda name: "base_model.model." + name.replace("q_proj.", "q_proj.base_layer."),
    ],
)
def test_a_wrappers_names_are_taken_off(wrap):
    model, tokens = tiny_model(), tiny_tokens(8)
    path = model.variant(tensors={wrap(name): each for name, each in model.tensors.items()}).path
    np.testing.assert_allclose(run_logits(path, tokens), model.logits(tokens), atol=1e-3)


def test_two_copies_under_different_wrappers_are_refused(tmp_path):
    tensors = {"matrix": OLD["matrix"], "_orig_mod.matrix": NEW["matrix"]}
    assert "holds matrix twice" in refusal(write_model(tmp_path, tensors))


def test_code_that_a_plain_family_brings_is_named():
    model = tiny_model("qwen2")
    config = model.config | {"auto_map": {"AutoModel": "own.Model"}}
    map_checkpoint(opened(model.variant(config).path), monitor=(monitor := Recorder()))
    assert "own code (own.Model)" in monitor.warnings[0]
