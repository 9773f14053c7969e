import json

import pytest

from numadeck.checkpoints.library import scan_library
from numadeck.loading.library import with_support
from numadeck.monitor import Monitor
from tests.checkpoints.gguf_files import small_gguf
from tests.checkpoints.samples import (
    Recorder,
    opened,
    sample_tensors,
    write_json,
    write_model,
    write_shards,
)


@pytest.fixture
def home(tmp_path, monkeypatch, hub):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    for name in ("XDG_CACHE_HOME", "LLAMA_CACHE"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def test_every_source_is_found_and_opens(home, hub):
    write_model(hub.root / "acme/tiny")
    small_gguf(hub.root / "acme/quants/sub/q.gguf")
    for model in ("acme/tiny", "acme/quants"):
        opened(model).fetch(Monitor())
    small_gguf(home / ".lmstudio/models/acme/studio/s.gguf")
    small_gguf(home / ".lmstudio/models/acme/studio/mmproj-s.gguf")
    small_gguf(home / ".cache/llama.cpp/cpp.gguf")
    small_gguf(home / "ollama/blobs/sha256-ab")
    manifest = home / "ollama/manifests/registry/library/alpaca/7b"
    manifest.parent.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:ab"}
    write_json(manifest, {"layers": [layer]})
    own = write_model(home / "models/deep/own")
    (own / "circle").symlink_to(home / "models")

    before = set(home.glob("*/*/*"))
    entries = scan_library(["~/models", own])
    assert [(entry.name, entry.source, entry.architecture) for entry in entries] == [
        ("acme/quants/sub/q.gguf", "hub", "llama"),
        ("acme/tiny", "hub", "LlamaForCausalLM"),
        ("alpaca:7b", "Ollama", "llama"),
        ("cpp.gguf", "llama.cpp", "llama"),
        ("own", "folder", "LlamaForCausalLM"),
        ("s.gguf", "LM Studio", "llama"),
    ]
    assert entries[4].size_bytes == (own / "model.safetensors").stat().st_size
    assert all(entry.complete and opened(entry.model).tensors for entry in entries)
    assert set(home.glob("*/*/*")) == before


def test_broken_models_are_listed_as_incomplete(home):
    next(write_shards(home / "a", sample_tensors()).glob("model-*")).unlink()
    write_model(home / "b").joinpath("config.json").write_text("{")
    (home / "c.gguf").write_text("junk")
    entries = scan_library([home, home / "gone"], monitor := Recorder())
    assert {entry.name: entry.complete for entry in entries} == dict.fromkeys(
        ["a", "b", "c.gguf"], False
    )
    assert "gone" in monitor.warnings[0]


def test_unknown_architectures_are_marked_and_adapters_name_their_base(tmp_path):
    configs = {
        "known": {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"},
        "renamed": {"architectures": ["MyForCausalLM"], "model_type": "llama"},
        "draft": {"model_type": "medusa"},
        "unknown": {"architectures": ["Qwen9ForCausalLM"], "model_type": "qwen9"},
    }
    for name, config in configs.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        (tmp_path / name / "model.safetensors").touch()
    small_gguf(tmp_path / "a.gguf", extra=lambda w: w.add_string("general.architecture", "rwkv7"))
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "acme/base"}')
    found = {e.name: with_support(e) for e in scan_library([tmp_path]) if e.source == "folder"}
    assert {name for name, entry in found.items() if entry.problem} == {"unknown", "a.gguf"}
    assert "Qwen3ForCausalLM" in found["unknown"].problem
    assert found[tmp_path.name].base == "acme/base"
