"""Checkpoints that hold more than a decoder."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import save_file

import numadeck
from tests.checkpoints.samples import text_of
from tests.support.tiny_models import tiny_model, tiny_tokens


def test_a_file_that_holds_only_the_vision_tower_is_not_downloaded(hub):
    model, repo = tiny_model("gemma3-vision"), hub.root / "acme/seeing"
    shutil.copytree(model.path, repo, ignore=shutil.ignore_patterns("*.safetensors"))
    owners = {
        name: f"model-0000{1 + ('language_model' not in name)}-of-00002.safetensors"
        for name in model.tensors
    }
    for file in set(owners.values()):
        save_file({k: v for k, v in model.tensors.items() if owners[k] == file}, repo / file)
    (repo / "model.safetensors.index.json").write_text(json.dumps({"weight_map": owners}))
    with numadeck.load("acme/seeing", device="cpu", quant="fp32") as loaded:
        assert np.abs(loaded.logits(tiny_tokens(9)) - model.logits(tiny_tokens(9))).max() < 1e-3
    fetched = [path.name for path in hub.cache.glob("*/snapshots/*/*.safetensors")]
    assert (len(set(owners.values())), fetched) == (2, ["model-00001-of-00002.safetensors"])


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "text", "text": "What is it?"}, {"type": "image", "url": "a.png"}]},
        {"content": [{"type": "image_url", "image_url": {"url": "a.png"}}]},
        {"content": "What is it?", "images": ["a.png"]},
    ],
)
def test_an_image_is_refused(message):
    with (
        numadeck.load(tiny_model("smolvlm", tokenizer=True).path, device="cpu") as loaded,
        pytest.raises(numadeck.PromptError, match="Message 1 holds an image"),
    ):
        loaded.chat([{"role": "user", **message}])


def test_a_template_that_reads_only_parts_gets_them():
    model = tiny_model("smolvlm", tokenizer=True).variant()
    (model.path / "chat_template.jinja").write_text(
        "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
        "{% if part['type'] == 'text' %}{{ part['text'] }}{% endif %}{% endfor %}{% endfor %}"
    )
    text = text_of(model.path)
    assert text.tokenizer.decode(text.encode_chat([{"role": "user", "content": "Hi"}])) == "user:Hi"
