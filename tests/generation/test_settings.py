from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numadeck import SettingsError
from numadeck.settings import Settings, WeightLayout
from numadeck.settings.id_lists import format_cpus
from numadeck.settings.parser import parse_settings


@pytest.mark.parametrize(
    ("name", "typed", "clean"),
    [
        ("quant", " Q4_0 ", "q4_0"),
        ("quant", "Float16", "fp16"),
        ("kv", "Q8", "q8_0"),
        ("dtype", "half", "fp16"),
        ("dtype", "FULL", "fp32"),
        ("dtype", "torch.bfloat16", "bf16"),
        ("dtype", "", "auto"),
        ("device", " CUDA : 1 ", "cuda:1"),
        ("compile", True, "on"),
        ("compile", False, "off"),
        ("isa", "AVX512-VNNI", "avx512_vnni"),
        ("draft", "Lookup", "lookup"),
        ("draft", "Org/Small-Model", "Org/Small-Model"),
        ("draft", "off", None),
        ("model", Path("/a b/Ünï"), "/a b/Ünï"),
        ("context", " 2048", 2048),
        ("context", np.int64(64), 64),
        ("threads", "Auto", None),
        ("nodes", "0,0", (0, 0)),
        ("nodes", " 0 - 2, 5", (0, 1, 2, 5)),
        ("nodes", 0, (0,)),
        ("nodes", [1, 0], (1, 0)),
        ("nodes", (), ()),
        ("cpus", "0-2,8; 4", ((0, 1, 2, 8), (4,))),
        ("cpus", [0, 1], ((0, 1),)),
        ("cpus", [[0], "2-3"], ((0,), (2, 3))),
        ("role_placement", "Head = MIRROR, down=first", {"head": "mirror", "down": "first"}),
        ("role_placement", {"head": "auto"}, {}),
        ("layout", "pad-gemm, Transpose_Head=no", WeightLayout(None, False, True)),
        ("layout", {"pad_4bit": False, "pad_gemm": None}, WeightLayout(pad_4bit=False)),
        ("memory_fraction", "80%", 0.8),
        ("memory_fraction", "0,5", 0.5),
        ("overcommit", "Yes", True),
    ],
)
def test_spellings_give_the_clean_value(name, typed, clean):
    parsed = parse_settings({name: typed})
    assert getattr(parsed, name) == clean
    assert msgspec.json.decode(msgspec.json.encode(parsed), type=Settings) == parsed


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("model", " "),
        ("model", 3),
        ("quant", "q3"),
        ("kv", "bf16"),
        ("device", "cuda:x"),
        ("context", 0),
        ("context", 1.5),
        ("threads", True),
        ("threads", "-1"),
        ("nodes", "0,,1"),
        ("nodes", "3-1"),
        ("nodes", "0-99999999999"),
        ("cpus", "0;;1"),
        ("role_placement", "heads=split"),
        ("layout", "pad_gemm=maybe"),
        ("memory_fraction", "nan"),
        ("memory_fraction", 2),
    ],
)
def test_bad_values_are_named(name, typed):
    with pytest.raises(SettingsError) as caught:
        parse_settings({name: typed})
    assert caught.value.cause == f"{name} cannot be {typed!r}."
    assert name in caught.value.remedy


def test_every_problem_is_reported_at_once():
    with pytest.raises(SettingsError) as caught:
        parse_settings({"quant": "q3", "treads": 2, "batch": "many"})
    assert all(word in caught.value.cause for word in ("q3", "treads", "many"))
    assert all(word in caught.value.remedy for word in ("q4_0", "Did you mean threads?", "whole"))


@pytest.mark.parametrize("other", [{"nodes": "0,1"}, {"threads": 3}])
def test_cpu_lists_must_agree_with_nodes_and_threads(other):
    with pytest.raises(SettingsError, match="cpus"):
        parse_settings({"cpus": "0-1", **other})


def test_values_apply_over_a_base():
    base = Settings(model="a/b", quant="q4_0", context=64)
    assert parse_settings({"Head-Quant": "fp16", "context": None}, base) == Settings(
        model="a/b", quant="q4_0", head_quant="fp16"
    )


def test_every_field_is_read_back_as_it_is():
    full = Settings(draft="lookup", nodes=(0, 0), cpus=((0,), (1,)), memory_fraction=0.5)
    assert parse_settings(msgspec.structs.asdict(full)) == full
    assert parse_settings(msgspec.structs.asdict(Settings())) == Settings()


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=8), min_size=1, max_size=4))
def test_cpu_lists_survive_formatting(cpus):
    assert parse_settings({"cpus": format_cpus(cpus)}).cpus == tuple(map(tuple, cpus))
