from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import AutoTokenizer

import numadeck
from numadeck.bundled import resource
from numadeck.folders import user_folder
from numadeck.loading.calibration.sample import read_sample
from numadeck.loading.sections import SectionLoader, States
from numadeck.monitor import Monitor
from numadeck.runtime.starting import prepare
from numadeck.settings import Settings
from numadeck.settings.parser import parse_size
from numadeck.settings.sizes import format_size
from numadeck.tuning.quality import evaluation_text, measure_quality
from tests.support.blocks import WIDE
from tests.support.tiny_models import tiny_model, tiny_tokens
from tests.tuning.helpers import Listener

TEXT = resource("texts", "calibration.txt").read_text(encoding="utf-8")


def prepared(settings, monitor=None, **changes):
    return prepare(replace(settings, **{"quant": "q4_0", **changes}), monitor or Monitor())


def weight_bytes(settings, **changes):
    return prepared(settings, **changes).preview.review.fit.weight_bytes


def raised(settings, **changes):
    weights = prepared(settings, **changes).preview.review.plan.weights
    return {
        each.name
        for each in weights
        if each.format not in ("q4_0", "fp32") and each.layer is not None
    }


def test_no_text_that_scores_shares_a_passage_with_the_one_that_calibrates():
    def passages(text):
        words = text.lower().split()
        return {tuple(words[at : at + 5]) for at in range(len(words) - 4)}

    prose, chats = read_sample(None, Monitor())
    seen = passages(" ".join((prose, *(turn for chat in chats for turn in chat))))
    others = (Path(__file__).parents[2] / "benchmarks" / "texts").iterdir()
    for text in (evaluation_text(), *(path.read_text(encoding="utf-8") for path in others)):
        assert not seen & passages(text)


def test_importance_is_what_transformers_sees_on_the_users_text(tiny, monkeypatch, tmp_path):
    # Measured in fp32 here: a random model amplifies the usual 8-bit rounding, which would hide
    # a slightly wrong text or window.
    on_cpu = SectionLoader.on_cpu
    monkeypatch.setattr(SectionLoader, "on_cpu", lambda *given: on_cpu(*given[:2], "fp32"))
    model, inputs = tiny_model(tokenizer=True).reference, []
    hook = model.model.layers[1].mlp.down_proj.register_forward_pre_hook(
        lambda _, given: inputs.append(given[0])
    )
    with hook, torch.no_grad():
        model(torch.tensor([AutoTokenizer.from_pretrained(tiny.model).encode(TEXT[:200])]))
    (own := tmp_path / "own é.txt").write_text(TEXT[:200], encoding="utf-16")
    found = prepared(tiny, listener := Listener(), calibrate=True, calibration_text=str(own))
    found = found.importance["layers.1.down"]
    assert "5,000 or more" in listener.warnings[0]
    np.testing.assert_allclose(found, inputs[0].square().mean((0, 1)), rtol=1e-3)


def test_a_section_takes_only_the_cache_that_its_text_needs(tiny):
    inspection = prepared(tiny).inspection
    loader = SectionLoader(inspection.checkpoint, replace(tiny, context=128, cache_tokens=128))
    section = inspection.mapped.program.section(0, 1)
    with loader.load(section, States([np.zeros(200, np.int32)]), Monitor()) as backend:
        assert backend.plan.cache.tokens == 200


def test_both_backends_load_the_same_calibrated_weights(tiny):
    def logits(**settings):
        with numadeck.load(tiny.model, device="cpu", threads=1, quant="q4_0", **settings) as model:
            return model.logits(tiny_tokens(24))

    native, plain = logits(calibrate=True), logits()
    on_torch = logits(calibrate="on", backend="torch", dtype="fp32")
    assert np.abs(native - on_torch).mean() < np.abs(native - plain).mean() / 4


def test_the_cache_follows_the_weights_and_survives_damage(tiny):
    def listen(settings):
        prepared(settings, listener := Listener(), calibrate=True, calibration="quick")
        return "Calibrating" in listener.stages, len(listener.warnings)

    assert [listen(tiny), listen(tiny)] == [(True, 0), (False, 0)]
    [file] = (user_folder("cache") / "calibration").rglob("*.*")
    file.write_bytes(file.read_bytes()[:100])
    assert [listen(tiny), listen(tiny)] == [(True, 1), (False, 0)]
    assert listen(replace(tiny, model=str(tiny_model(tokenizer=True, seed=1).path))) == (True, 0)


@pytest.mark.parametrize("quant", ["auto", "q4_0"])
def test_both_4_bit_options_show_the_size_of_the_mixed_plan(tiny, quant):
    low, high = weight_bytes(tiny), weight_bytes(tiny, quant="q8_0")
    review = prepared(tiny, quant=quant, weight_budget=2 * high).preview.review
    sizes = {option.quant: option.weight_bytes for option in review.formats}
    assert sizes["auto"] == sizes["q4_0"] == high > low


def test_the_mixed_plan_fills_its_budget_and_gains_quality(tiny):
    low, high = weight_bytes(tiny), weight_bytes(tiny, quant="q8_0")
    budget = (low + high) // 2
    assert budget - (high - low) / 8 < weight_bytes(tiny, weight_budget=budget) <= budget
    assert weight_bytes(tiny, quant="auto", weight_budget=low) <= low
    assert weight_bytes(tiny, weight_budget=2 * high) == high
    kls = [
        measure_quality(replace(tiny, weight_budget=size), Monitor(), tokens=200)[0].kl.value
        for size in (low, budget, high)
    ]
    assert kls[0] > 2 * kls[1] > 2 * kls[2]
    with pytest.raises(numadeck.FitError, match=f"{low:,} bytes"):
        prepared(tiny, weight_budget=low - 1)


def test_a_budget_chooses_among_many_formats_and_beats_one_format_of_its_size(tiny):
    wide = replace(tiny, model=str(tiny_model(tokenizer=True, **WIDE).path), head_quant="q8_0")
    single = replace(wide, quant="q5_0")
    mixed = replace(wide, weight_budget=weight_bytes(wide, quant="q5_0"))
    (one, _), (many, loaded) = (measure_quality(s, Monitor(), tokens=300) for s in (single, mixed))
    formats = {each.format for each in loaded.preview.review.plan.weights}
    assert len(formats - {"fp32", "q8_0"}) >= 3
    assert many.weight_bytes <= one.weight_bytes
    assert many.kl.value < one.kl.value


def test_matrices_that_cannot_matter_are_raised_last(tiny):
    model = tiny_model(tokenizer=True)
    name = "model.layers.0.self_attn.o_proj.weight"
    muted = model.variant(tensors={**model.tensors, name: model.tensors[name] * 0})
    settings = replace(tiny, model=str(getattr(muted, "path", muted)))
    budget = (weight_bytes(tiny) + weight_bytes(tiny, quant="q8_0")) // 2
    attention = {f"layers.0.{role}" for role in ("query", "key", "value", "output")}
    assert raised(tiny, weight_budget=budget) & attention
    assert not raised(settings, weight_budget=budget) & attention


def test_settings_without_effect_say_so(tiny):
    prepared(tiny, listener := Listener(), quant="q8_0", calibrate=True, weight_budget=1 << 30)
    assert [text.split()[0] for text in listener.warnings] == ["calibrate", "weight_budget"]
    assert "Calibrating" not in listener.stages
    with pytest.raises(numadeck.PromptError, match="no usable tokenizer"):
        prepared(tiny, model=str(tiny_model().path), calibrate=True)


def test_sizes():
    sizes = {"110MB": 110_000_000, " 4,5 gib": 9 << 29, "2G": 2 << 30, 123457: 123457}
    for text, size in sizes.items():
        assert parse_size("size", text) == parse_size("size", format_size(size)) == size
    for text in ("8", "1,500 MB", "-1GB", "3 parsecs", "nan"):
        with pytest.raises(numadeck.SettingsError):
            parse_size("size", text)


@pytest.mark.slow
def test_calibration_lowers_a_real_models_kl_by_half_at_equal_bytes():
    plain, calibrated = (
        measure_quality(
            Settings(device="cpu", threads=1, quant="q4_0", calibrate=on), Monitor(), tokens=1024
        )[0]
        for on in (False, True)
    )
    assert calibrated.weight_bytes == plain.weight_bytes
    assert calibrated.kl.value <= 0.5 * plain.kl.value
