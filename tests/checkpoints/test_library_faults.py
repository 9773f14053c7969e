"""A library that has changed its interface is named, and the file is not blamed."""

import pytest
import torch

from numadeck.errors import InstallationError
from tests.checkpoints.gguf_files import add_byte_level, small_gguf
from tests.checkpoints.samples import (
    CHAT,
    llama_pipeline,
    piece_model,
    sample_tensors,
    text_of,
    write_model,
    write_ranks,
)


def write_pickle(folder):
    (folder / "model.safetensors").unlink()
    torch.save(sample_tensors(), folder / "pytorch_model.bin")


def write_gguf(folder):
    (folder / "model.safetensors").unlink()
    small_gguf(folder / "a.gguf", extra=add_byte_level)


@pytest.mark.parametrize(
    ("write", "removed"),
    [
        (llama_pipeline, "tokenizers.Tokenizer.encode"),
        (llama_pipeline, "tokenizers.Tokenizer.encode_batch_fast"),
        (write_gguf, "tokenizers.Tokenizer.encode"),
        (piece_model, "sentencepiece.SentencePieceProcessor"),
        (lambda folder: write_ranks(folder / "qwen.tiktoken"), "tiktoken.Encoding"),
        (write_pickle, "torch.load"),
    ],
)
def test_the_library_is_named(tmp_path, monkeypatch, write, removed):
    write(write_model(tmp_path))
    monkeypatch.delattr(removed)
    with pytest.raises(InstallationError, match=f"library {removed.split('.')[0]} ") as caught:
        text_of(tmp_path)
    assert str(tmp_path) not in str(caught.value)
    assert "pip install" in caught.value.remedy


def test_a_template_is_not_blamed_for_a_broken_jinja(tmp_path, monkeypatch):
    piece_model(write_model(tmp_path))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (tmp_path / "jinja2.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(InstallationError, match="library jinja2"):
        text_of(tmp_path).encode_chat(CHAT)
