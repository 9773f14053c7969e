import json
import os
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from numadeck.checkpoints.addresses import HubAddress, parse_address
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.errors import CheckpointError
from tests.checkpoints.samples import (
    CONFIG,
    Recorder,
    assert_holds,
    opened,
    read_all,
    refusal,
    sample_tensors,
    write_json,
    write_model,
    write_shards,
)

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


@pytest.mark.parametrize(
    ("dtype", "encoding"),
    [(torch.float32, "fp32"), (torch.float16, "fp16"), (torch.bfloat16, "bf16")],
)
def test_rows_and_spans_hold_the_saved_values(tmp_path, dtype, encoding):
    tensors = sample_tensors(dtype)
    checkpoint = opened(write_model(tmp_path, tensors))
    assert_holds(checkpoint, tensors)
    assert checkpoint.tensors["stack"].encoding == encoding
    assert np.array_equal(
        checkpoint.read_rows("stack", 4, 7), tensors["stack"].float().view(15, 8)[4:7]
    )
    span = checkpoint.file_span("matrix")
    expected = tensors["matrix"].view(torch.uint8).numpy().tobytes()
    assert span.path.read_bytes()[span.offset :][: len(expected)] == expected
    with pytest.raises(IndexError):
        checkpoint.read_rows("matrix", 30, 38)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16])
def test_every_bit_pattern_decodes_as_in_torch(tmp_path, dtype):
    patterns = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
    tensor = torch.from_numpy(patterns).view(dtype)
    values = read_all(opened(write_model(tmp_path, {"all": tensor})), "all")
    np.testing.assert_array_equal(values, tensor.float())


def test_shards_load_through_links_and_among_other_files(tmp_path):
    tensors = sample_tensors()
    folder = write_shards(tmp_path / "model", tensors)
    for shard in folder.glob("model-*"):
        shard.symlink_to(shard.rename(tmp_path / f"blob{shard.name}"))
    save_file({"other": torch.ones(2)}, folder / "consolidated.safetensors")
    (folder / "training_args.bin").write_text("junk")
    (folder / "._model.safetensors").write_text("junk")
    assert_holds(opened(folder), tensors)
    assert_holds(opened(folder / "model-00002-of-00004.safetensors"), tensors)


def test_numbered_shards_need_no_index(tmp_path):
    write_shards(tmp_path, sample_tensors()).joinpath("model.safetensors.index.json").unlink()
    assert_holds(opened(tmp_path), sample_tensors())


def test_unaligned_unordered_and_empty_tensors_load(tmp_path):
    header = {
        "late": {"dtype": "F32", "shape": [2], "data_offsets": [1, 9]},
        "__metadata__": {"note": "x" * 200_001},
        "empty": {"dtype": "F16", "shape": [0, 4], "data_offsets": [1, 1]},
        "early": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
    }
    text = json.dumps(header).encode() + b"   "
    data = struct.pack("<Q", len(text)) + text + struct.pack("<Bff", 7, 1.5, -2)
    write_model(tmp_path).joinpath("model.safetensors").write_bytes(data)
    expected = {
        "late": torch.tensor([1.5, -2]),
        "empty": torch.zeros(0, 4),
        "early": torch.tensor([7]),
    }
    assert_holds(opened(tmp_path), expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_json_from_a_windows_editor_reads_the_same(tmp_path, encoding):
    write_shards(tmp_path, sample_tensors())
    for path in tmp_path.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert opened(tmp_path).config == CONFIG


@pytest.mark.parametrize(
    "spelling",
    [
        "{}",
        " {}/ \n",
        '"{}"',
        "'{}'",
        "{}/config.json",
        "{}/model.safetensors",
        "file://{}",
        "~/{name}",
    ],
)
def test_paths_as_people_type_them(tmp_path, monkeypatch, spelling):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = write_model(tmp_path / 'Zoë\'s "best" model')
    checkpoint = opened(spelling.format(folder, name=folder.name))
    assert checkpoint.name == folder.name
    assert_holds(checkpoint, sample_tensors())


@pytest.mark.parametrize(
    ("text", "address"),
    [
        (" 'acme/tiny-1.5' ", HubAddress("acme/tiny-1.5")),
        ("https://huggingface.co/acme/tiny/", HubAddress("acme/tiny")),
        ("hf.co/acme/tiny?library=x#top", HubAddress("acme/tiny")),
        (
            "https://huggingface.co/acme/tiny/tree/refs%2Fpr%2F2",
            HubAddress("acme/tiny", "refs/pr/2"),
        ),
        (
            "https://huggingface.co/acme/tiny/blob/v2/a/b.gguf",
            HubAddress("acme/tiny", "v2", "a/b.gguf"),
        ),
        ("acme/tiny/q4.gguf", HubAddress("acme/tiny", file="q4.gguf")),
    ],
)
def test_hub_addresses(text, address):
    assert parse_address(text) == address


@pytest.mark.parametrize(
    "text", ["/no/such", "./no", "~nobody-here/x", "a/b/c", "a/b/../../x.gguf", "a\0b", "x" * 5000]
)
def test_a_wrong_path_is_not_taken_for_a_hub_id(text):
    assert "does not exist" in refusal(text)


@pytest.mark.parametrize(
    ("file", "change", "expected"),
    [
        ("model.safetensors", lambda data: LFS_POINTER.encode(), "git lfs pull"),
        ("model.safetensors", lambda data: data[:-1], "cut off"),
        ("model.safetensors", lambda data: data[:40], "cut off"),
        ("model.safetensors", lambda data: b"", "cut off"),
        ("model.safetensors", lambda data: b"<html>Not found</html>", "not a safetensors"),
        (
            "model.safetensors",
            lambda data: data.replace(b"[37,72]", b"[38,72]"),
            "needs 10,944 bytes",
        ),
        ("model.safetensors", lambda data: data.replace(b"F32", b"C64"), "C64"),
        ("config.json", lambda data: data[:-3], "line"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: b"\r\n", "it is empty"),
        ("config.json", lambda data: b"// Mine\n" + data, "line 1 has a comment"),
        ("config.json", lambda data: b'{\n"a": 1,\n}', "line 2 has a comma"),
        ("config.json", lambda data: b'{\n"a": True}', "at 'True}', in line 2"),
        ("config.json", lambda data: data.decode().encode("cp1252"), "UTF-8"),
        ("config.json", lambda data: LFS_POINTER.encode(), "git lfs pull"),
    ],
)
def test_a_broken_file_is_named(tmp_path, file, change, expected):
    path = write_model(tmp_path) / file
    path.write_bytes(change(path.read_bytes()))
    message = refusal(tmp_path)
    assert str(path) in message
    assert expected in message


def test_missing_files_are_named(tmp_path):
    write_shards(tmp_path, sample_tensors())
    for name in ("model-00001-of-00004.safetensors", "model-00003-of-00004.safetensors"):
        (tmp_path / name).unlink()
    assert "00001-of-00004.safetensors, model-00003" in refusal(tmp_path)
    (tmp_path / "config.json").unlink()
    assert "config.json is missing" in refusal(tmp_path)
    (tmp_path / "empty").mkdir()
    assert "holds no weights" in refusal(tmp_path / "empty")


@pytest.mark.parametrize("name", ["../other/model.safetensors", "{}/other/model.safetensors"])
def test_an_index_cannot_leave_its_folder(tmp_path, name):
    write_model(tmp_path / "other")
    folder = write_shards(tmp_path / "model", sample_tensors())
    write_json(
        folder / "model.safetensors.index.json", {"weight_map": {"a": name.format(tmp_path)}}
    )
    assert "outside the model's folder" in refusal(folder)


def test_a_file_cut_short_while_loading_is_named(tmp_path):
    checkpoint = opened(write_model(tmp_path))
    os.truncate(tmp_path / "model.safetensors", 1000)
    with pytest.raises(CheckpointError, match=r"model\.safetensors was cut short"):
        read_all(checkpoint, "matrix")


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_files_hold_views_and_shared_storage(tmp_path, zipped):
    tensors = sample_tensors(torch.bfloat16)
    tensors |= {
        "turned": tensors["matrix"].T,
        "part": tensors["matrix"][5:9],
        "ids": torch.arange(5),
    }
    write_model(tmp_path).joinpath("model.safetensors").unlink()
    saved = tensors | {"lm_head.weight": tensors["matrix"]}
    torch.save(saved, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    monitor = Recorder()
    checkpoint = open_checkpoint(str(tmp_path), monitor)
    assert_holds(checkpoint, tensors)
    assert checkpoint.config["tie_word_embeddings"]
    assert checkpoint.file_span("turned") is None
    assert (checkpoint.file_span("part") is not None) == zipped
    assert len(monitor.warnings) == (0 if zipped else 1)


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_checkpoint_is_never_run(tmp_path, zipped):
    mark = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(mark),)

    write_model(tmp_path, auto_map={"AutoModel": "modeling.Model"})
    (tmp_path / "modeling.py").write_text(f"open({str(mark)!r}, 'w')")
    opened(tmp_path).load_text(Recorder())
    torch.save({"a": Payload()}, tmp_path / "x.bin", _use_new_zipfile_serialization=zipped)
    assert "runs no code" in refusal(tmp_path / "x.bin")
    assert not mark.exists()


@pytest.mark.parametrize(("suffix", "save"), [("pt", torch.save), ("safetensors", save_file)])
def test_draft_heads_open_without_a_config(tmp_path, suffix, save):
    heads = {"0.0.linear.weight": torch.eye(4), "0.0.linear.bias": torch.ones(4)}
    save(heads, tmp_path / f"medusa_lm_head.{suffix}")
    assert_holds(opened(tmp_path), heads)
    assert opened(tmp_path).config == {"model_type": "medusa"}


def test_a_cached_model_opens_without_heavy_imports(tmp_path):
    repo = tmp_path / "models--acme--tiny"
    snapshot = write_model(repo / "snapshots" / ("a" * 40))
    write_json(snapshot / "tokenizer.json", {})
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("a" * 40)
    script = """
import sys
from numadeck.checkpoints.opening import Monitor, open_checkpoint
checkpoint = open_checkpoint("ACME/Tiny", Monitor())
checkpoint.fetch(Monitor())
print(checkpoint.read_rows("matrix", 0, 2).shape)
print({"torch", "huggingface_hub", "gguf", "jinja2", "tiktoken"} & set(sys.modules))
"""
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (result.stdout, result.stderr) == (b"(2, 72)\nset()\n", b"")
