import copy
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM, AutoTokenizer

import numadeck
from numadeck.monitor import Monitor
from numadeck.settings import DEFAULT_MODEL, Settings
from numadeck.text_files import read_text_file
from numadeck.tuning.quality import evaluation_text, measure_quality
from tests.support.tiny_cases import FAMILY_CASES, sampled
from tests.support.tiny_models import tiny_model


def quality(settings, tokens=96, text=None, **changes):
    return measure_quality(replace(settings, **changes), Monitor(), text, tokens=tokens)[0]


def rounded(weight, kind):
    padded = np.pad(weight.numpy(), ((0, 0), (0, -weight.shape[1] % 32)))
    return torch.from_numpy(
        gguf.dequantize(gguf.quantize(padded, kind), kind)[:, : weight.shape[1]]
    )


@torch.no_grad()
def by_torch(model, windows):
    """Per-token KL, agreement and losses, with no code of numadeck's."""
    lossy = copy.deepcopy(model)
    for name, weight in lossy.named_parameters():
        if weight.ndim == 2:
            kind = "Q4_0" if "layers" in name else "Q8_0"
            weight.copy_(rounded(weight, gguf.GGMLQuantizationType[kind]))
    p, q = (
        torch.cat([each(torch.tensor([ids])).logits[0, :-1].log_softmax(-1) for ids in windows])
        for each in (model, lossy)
    )
    following = torch.tensor([token for ids in windows for token in ids[1:]])[:, None]
    losses = [-each.gather(1, following) for each in (p, q)]
    return (p.exp() * (p - q)).sum(-1), (p.argmax(-1) == q.argmax(-1)).float(), *losses


def assert_agrees(report, kl, agreement, source_losses, losses):
    assert report.predicted_tokens == len(kl)
    assert report.kl.value == pytest.approx(float(kl.mean()), rel=0.02)
    assert report.kl.error == pytest.approx(float(kl.std()) / len(kl) ** 0.5, rel=0.05)
    assert report.top1.value == pytest.approx(float(agreement.mean()), abs=0.02)
    assert report.perplexity.value == pytest.approx(float(losses.mean().exp()), rel=0.02)
    source = float(source_losses.mean().exp())
    assert report.source_perplexity.value == pytest.approx(source, rel=1e-4)
    own = [token.kl for token in report.tokens if token.kl is not None]
    assert np.corrcoef(own, kl)[0, 1] > 0.95


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_agrees_with_torch_over_several_windows(tiny, backend):
    ids = AutoTokenizer.from_pretrained(tiny.model).encode(evaluation_text()[:600])
    report = quality(tiny, 600, quant="q4_0", backend=backend, dtype="fp32", context=256)
    windows = [ids[:256], ids[256:512], ids[512:]]
    assert_agrees(report, *by_torch(tiny_model(tokenizer=True).reference, windows))


@pytest.mark.slow
def test_agrees_with_torch_on_a_real_model():
    ids = AutoTokenizer.from_pretrained(DEFAULT_MODEL).encode(evaluation_text())[:512]
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    assert_agrees(
        quality(Settings(device="cpu", threads=1), 512, quant="q4_0"), *by_torch(model, [ids])
    )


@pytest.mark.parametrize("family", sampled(FAMILY_CASES))
def test_streaming_gives_what_the_whole_model_gives(family):
    path = tiny_model(family, tokenizer=True).path
    settings = {"device": "cpu", "threads": 1, "quant": "q4_0"}
    with numadeck.load(path, **settings) as model:
        ids = model.tokenize(evaluation_text()[:40])
        losses = torch.nn.functional.cross_entropy(
            torch.from_numpy(model.logits(ids))[:-1], torch.tensor(ids[1:])
        )
    report = quality(Settings(str(path), **settings), text=evaluation_text()[:40])
    assert report.perplexity.value == pytest.approx(float(losses.exp()), rel=1e-5)
    assert all(0.02 < each.error < 0.3 for each in report.weight_errors if each.format == "q4_0")


def test_the_source_format_loses_nothing(tiny):
    report = quality(tiny, quant="fp32")
    assert (report.kl.value, report.top1.value, set(report.layer_errors)) == (0, 1, {0})


def test_errors_follow_the_formats(tiny):
    four, eight = quality(tiny, quant="q4_0"), quality(tiny, quant="q8_0")
    assert all(a > 5 * b > 0 for a, b in zip(four.layer_errors, eight.layer_errors, strict=True))
    assert four.role_errors["down"] > 5 * eight.role_errors["down"] > 0
    assert four.role_errors["head"] == pytest.approx(eight.role_errors["head"])
    assert quality(tiny, quant="fp32", kv="q8_0").kl.value > 0


def test_tokens_spell_the_text_and_mark_differences(tiny):
    text = "Größe, 温度 <b>and</b> 🙂. " * 4
    report = quality(tiny, 500, text, quant="q4_0", context=50)
    assert "".join(token.text for token in report.tokens) == text
    differing = sum(not token.agrees for token in report.tokens)
    assert differing == round((1 - report.top1.value) * report.predicted_tokens) > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text": " \n"}, "empty"),
        ({"text": "a"}, "too short"),
        ({"model": "random:small"}, "Random weights"),
        ({"task": "embed"}, "task is embed"),
    ],
)
def test_refusals(tiny, changes, message):
    with pytest.raises(numadeck.PromptError, match=message):
        quality(tiny, **changes)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_far_below_the_models_size():
    sizes = {"hidden_size": 576, "intermediate_size": 2048, "num_hidden_layers": 16}
    path = tiny_model(tokenizer=True, **sizes).path
    script = """
import re, sys
from numadeck.tuning.quality import Monitor, Settings, measure_quality
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
measure_quality(Settings(sys.argv[1], device="cpu", threads=1, quant="fp32"), Monitor(), tokens=16)
print(peak() - before)
"""
    growth = int(subprocess.check_output([sys.executable, "-c", script, path], timeout=300))
    assert growth < sum(file.stat().st_size for file in path.iterdir()) / 3


FRENCH = "Le café où nous déjeunions était fermé, et l’hôtel coûtait 80 € la nuit.\nÀ demain !\n"
RUSSIAN = "Вчера вечером мы долго гуляли по городу и говорили о том, что будет дальше.\n" * 3
JAPANESE = "昨日の夜は友達と一緒に駅の近くで夕食を食べて、それから映画を見ました。\n" * 3


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((FRENCH, each) for each in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")),
        (FRENCH, "utf-16-le"),
        (FRENCH, "utf-16-be"),
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8-r"),
        (JAPANESE, "shift_jis"),
    ],
    ids=lambda value: value[:9],
)
def test_text_in_common_encodings(tmp_path, text, encoding):
    (path := tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_text_file(path)[0] == text
    assert read_text_file(path, encoding) == (text, None)


def test_only_a_guess_is_named_and_a_long_file_is_cut(tmp_path):
    (path := tmp_path / "text").write_bytes(FRENCH.encode("cp1252"))
    assert read_text_file(path)[1] == "cp1252"
    path.write_text("a" + "é" * (3 << 20), encoding="utf-8")
    assert read_text_file(path) == ("a" + "é" * ((2 << 20) - 1), None)


def test_files_that_are_not_text(tmp_path):
    (path := tmp_path / "image").write_bytes(bytes(range(256)) * 8)
    for arguments, message in [
        ((path,), "not a text file"),
        ((path, "utf-8"), "not utf-8 text"),
        ((path, "base64"), "no encoding"),
        ((tmp_path,), "cannot be read"),
    ]:
        with pytest.raises(numadeck.StorageError, match=message):
            read_text_file(*arguments)
