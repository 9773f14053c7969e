"""Limits and fuzzing. FUZZ_ROUNDS lengthens the fuzzing, and FUZZ_SEED varies it."""

import json
import os
import random
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import torch

from tests.checkpoints import quantized_files
from tests.checkpoints.gguf_files import add_byte_level, small_gguf
from tests.checkpoints.samples import (
    piece_model,
    sample_tensors,
    write_json,
    write_model,
    write_ranks,
    write_shards,
)

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "30"))
SEED = os.environ.get("FUZZ_SEED", "0")
HUGE = 1 << 34


def read_capped(models):
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("capped_reader.py")],
        input="\n".join(map(str, models)),
        env=os.environ | {"OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=120 + len(models),
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return json.loads(result.stdout)


def safetensors(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


def shaped(*shape):
    return safetensors({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, 4]}})


def gguf_start(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def test_past_each_limit_comes_a_refusal(tmp_path):
    key = gguf_start(0, 1) + struct.pack("<Q", 1) + b"k"
    weights = "model.safetensors"
    cases = [  # The file, its start, its size if it is padded with a hole, and the refusal.
        ("config.json", b"{", HUGE, "limit is 16,777,216"),
        ("config.json", b'{"a":' + b"[" * 65 + b"]" * 65 + b"}", None, "64 levels"),
        ("config.json", b'{"a":' + b"[" * 500_000, None, "64 levels"),
        ("config.json", b'{"a":[' + b"[]," * 2_000_000 + b"0]}", None, "limit is 2,000,000"),
        ("config.json", b'{"a":' + b"9" * 1_000_000 + b"}", None, "not valid JSON"),
        (weights, struct.pack("<Q", HUGE - 8) + b"{", HUGE, "limit is 67,108,864"),
        (weights, safetensors(dict.fromkeys(range(500_001), 0)), None, "limit is 500,000"),
        (weights, shaped(*[1] * 9), None, "9 axes"),
        (weights, shaped(0, 1 << 60), None, "along one axis"),
        (weights, shaped(1 << 28, 1 << 28), None, "limit is 1,099,511,627,776"),
        (weights, shaped(-1, -1), None, "shape [-1, -1]"),
        ("a.gguf", gguf_start(1 << 60, 0), HUGE, "limit is 500,000"),
        ("a.gguf", gguf_start(0, 1 << 60), HUGE, "metadata keys"),
        ("a.gguf", key + struct.pack("<IQ", 8, HUGE - 99), HUGE, "limit is 67,108,864"),
        ("a.gguf", key + struct.pack("<IIQ", 9, 8, 1 << 40), HUGE, "limit is 2,000,000"),
        ("a.gguf", key + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 9999, None, "nesting"),
        ("a-00001-of-999999.gguf", b"GGUF", None, "limit is 10,000"),
    ]
    expected = {}
    for number, (name, start, size, message) in enumerate(cases):
        path = write_model(tmp_path / str(number)) / name
        path.write_bytes(start)
        os.truncate(path, size or len(start))
        expected[str(path)] = message
    with zipfile.ZipFile(bomb := tmp_path / "1/bomb.bin", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(17 << 20))
    expected[str(shutil.move(bomb, write_model(tmp_path / "bomb")))] = "limit is 16,777,216"
    for model, outcome in read_capped(expected).items():
        assert outcome.startswith("refused")
        assert expected[model] in outcome
    shutil.rmtree(tmp_path)


def originals(root):
    """The files to spoil, each in a working model."""
    yield write_model(root / "plain") / "model.safetensors"
    yield root / "plain/config.json"
    yield write_shards(root / "shards", sample_tensors()) / "model.safetensors.index.json"
    yield small_gguf(root / "gguf/a.gguf")
    yield small_gguf(
        root / "vocabulary/a.gguf", extra=lambda writer: add_byte_level(writer, chat=False)
    )
    torch.save(
        {"a": torch.ones(3, 4), "b": torch.eye(3).T[1:]}, write_model(root / "torch") / "a.bin"
    )
    yield root / "torch/a.bin"
    write_ranks(write_model(root / "ranks") / "qwen.tiktoken")
    yield root / "ranks/qwen.tiktoken"
    piece_model(write_model(root / "pieces"))
    options = {"eos_token": {"content": "<x>"}, "added_tokens_decoder": {"350": {"content": "<x>"}}}
    write_json(root / "pieces/tokenizer_config.json", options | {"add_bos_token": True})
    yield root / "pieces/tokenizer_config.json"
    for make in (
        quantized_files.awq,
        quantized_files.gptq,
        quantized_files.packed,
        quantized_files.fp8,
    ):
        options, parts, _ = make((8, 64))
        tensors = quantized_files.as_tensors("a", parts)
        folder = write_model(root / make.__name__, tensors, quantization_config=options)
        yield from (folder / "config.json", folder / "model.safetensors")


def spoil_value(value, chance):
    if isinstance(value, dict | list) and value and chance.random() < 0.85:
        key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = spoil_value(value[key], chance)
        return value
    return chance.choice([None, True, -1, 0, 1, 3, 1 << 70, 0.5, "", "F16", "\udcff", [], [[]], {}])


def spoil(path, chance):
    data = bytearray(path.read_bytes())
    if path.suffix == ".json" and chance.random() < 0.8:
        return json.dumps(spoil_value(json.loads(data), chance)).encode()
    if path.suffix == ".safetensors" and chance.random() < 0.6:
        end = 8 + int.from_bytes(data[:8], "little")
        return safetensors(spoil_value(json.loads(data[8:end]), chance)) + data[end:]
    for _ in range(chance.randint(1, 3)):
        place = chance.randrange(min(len(data), chance.choice([64, 500, len(data)])))
        data[place] = chance.choice([0, 1, 9, 127, 255, data[place] ^ 1 << chance.randrange(8)])
    return data[: chance.randrange(len(data))] if chance.random() < 0.1 else data


def test_spoiled_files_are_read_or_refused(tmp_path):
    chance, models = random.Random(SEED), []
    for original in list(originals(tmp_path)):
        for _ in range(ROUNDS):
            folder = shutil.copytree(original.parent, tmp_path / f"spoiled-{len(models)}")
            (folder / original.name).write_bytes(spoil(original, chance))
            models.append(folder / original.name)
    outcomes = read_capped(models)
    crashes = {
        text[-300:]: f"{model} {text}" for model, text in outcomes.items() if "crashed" in text
    }
    assert not crashes, "\n".join(crashes.values())
    assert {text.partition(":")[0] for text in outcomes.values()} == {"read", "refused"}
