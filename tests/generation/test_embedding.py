import json
import logging

import gguf
import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import numadeck
from numadeck.export.writing import export_model
from tests.checkpoints.gguf_files import write_gguf
from tests.checkpoints.samples import Recorder, write_json
from tests.export.exporting import loaded
from tests.support.tiny_models import tiny_model, tiny_tokens

TEXTS = ["The River", "runs to the sea"]
WIDTH = 72


def load(path, **settings):
    return numadeck.load(str(path), device="cpu", quant="fp32", threads=1, **settings)


def save(folder, pooling, *later, **options):
    """A folder as sentence-transformers writes it, and its own vectors for `TEXTS`."""
    torch.manual_seed(0)
    source = tiny_model(tokenizer=True, task="embed").variant().path
    write_json(source / "tokenizer_config.json", {"pad_token": "<|endoftext|>"})
    stages = [modules.Transformer(str(source)), modules.Pooling(WIDTH, **pooling), *later]
    model = SentenceTransformer(modules=stages, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model.encode(TEXTS, batch_size=1, normalize_embeddings=True)


@pytest.mark.parametrize(
    "mode", ["mean", "cls", "max", "weightedmean", ("lasttoken", "mean_sqrt_len_tokens")]
)
def test_the_folders_pooling_is_followed(tmp_path, mode):
    expected = save(tmp_path, {"pooling_mode": mode})
    with load(tmp_path) as model:
        np.testing.assert_allclose(model.embed(TEXTS), expected, atol=1e-4)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_its_prompt_and_later_modules_are_followed(tmp_path, include_prompt):
    later = modules.Dense(WIDTH, 20, use_residual=True), modules.Normalize(), modules.LayerNorm(20)
    later += (modules.Dense(20, 20, bias=False, activation_function=torch.nn.GELU()),)
    options = {"prompts": {"query": "Q: "}, "default_prompt_name": "query", "truncate_dim": 9}
    expected = save(tmp_path, {"include_prompt": include_prompt}, *later, **options)
    with load(tmp_path) as model:
        np.testing.assert_allclose(model.embed(TEXTS), expected, atol=1e-4)


def test_the_older_spelling_is_followed(tmp_path, caplog):
    save(tmp_path, {})
    older = {"word_embedding_dimension": WIDTH, "pooling_mode_max_tokens": True}
    write_json(tmp_path / "1_Pooling/config.json", older | {"pooling_mode_mean_tokens": False})
    write_json(
        tmp_path / "sentence_bert_config.json", {"do_lower_case": True, "max_seq_length": 20}
    )
    expected = SentenceTransformer(str(tmp_path)).encode(TEXTS[0], normalize_embeddings=True)
    with load(tmp_path) as model:
        np.testing.assert_allclose(model.embed(TEXTS[0]), expected, atol=1e-4)
        model.embed("x" * 21)
    assert "max_seq_length would cut it to 20" in caplog.text


def test_an_unknown_module_is_refused_until_a_pooling_is_chosen(tmp_path, caplog):
    expected = save(tmp_path, {})
    listed = json.loads((tmp_path / "modules.json").read_text())
    write_json(tmp_path / "modules.json", [*listed, {"path": "2_Own", "type": "own.Whitening"}])
    with pytest.raises(numadeck.UnsupportedModelError, match=r"own\.Whitening"):
        load(tmp_path)
    with caplog.at_level(logging.WARNING), load(tmp_path, pooling="mean") as model:
        np.testing.assert_allclose(model.embed(TEXTS), expected, atol=1e-4)
    assert "own.Whitening" in caplog.text


@pytest.mark.parametrize(("kind", "rows"), [("MEAN", slice(None)), ("CLS", [0]), ("LAST", [-1])])
def test_a_ggufs_pooling_is_followed_and_exported(tmp_path, kind, rows):
    model, tokens = tiny_model(), tiny_tokens(9)
    expected = model.hidden(tokens)[rows].mean(axis=0)

    def add(writer):
        writer.add_pooling_type(gguf.PoolingType[kind])

    path = write_gguf(tmp_path / "a.gguf", model.config, model.tensors, extra=add)
    with loaded(path) as runner:
        export_model(runner, str(tmp_path / "b.gguf"), False, Recorder())
    for name in ("a.gguf", "b.gguf"):
        with load(tmp_path / name) as embedder:
            [vector] = embedder.embed([tokens])
        np.testing.assert_allclose(vector, expected / np.linalg.norm(expected), atol=1e-4)


def test_what_gguf_cannot_pool_is_not_exported(tmp_path):
    save(tmp_path / "model", {}, modules.Dense(WIDTH, 8))
    refused = pytest.raises(numadeck.UnsupportedModelError, match="Dense module")
    with loaded(tmp_path / "model") as runner, refused:
        export_model(runner, str(tmp_path / "a.gguf"), False, Recorder())
