"""Segments, and that only the executors themselves know which is which."""

import ast
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
from msgspec.structs import replace

from numadeck.errors import SettingsError
from numadeck.hardware.abilities import ABILITIES, NATIVE, TORCH
from numadeck.hardware.devices import ResolvedDevice
from numadeck.planning.executors import executor_named
from numadeck.planning.plan import Segment
from numadeck.settings import BackendName, Settings
from tests.planning.machines import two_sockets
from tests.planning.shapes import Shape

ROOT = Path(__file__).parents[2]
NAMES = get_args(BackendName)
MACHINE = two_sockets()


def name_comparisons(source):
    """The lines that compare something with a backend's name or abilities, or match on them."""

    def names_backend(node):
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            return any(map(names_backend, node.elts))
        if isinstance(node, ast.Attribute):
            return node.attr == "name" and names_backend(node.value)
        if isinstance(node, ast.Name):
            return node.id.isupper() and node.id.lower() in NAMES
        return isinstance(node, ast.Constant) and node.value in NAMES

    def operands(node):
        if isinstance(node, ast.MatchValue):
            return [node.value]
        if isinstance(node, ast.Compare) and ast.unparse(node.comparators[-1]) != "sys.modules":
            return [node.left, *node.comparators]
        return []

    nodes = ast.walk(ast.parse(source))
    return [node.lineno for node in nodes if any(map(names_backend, operands(node)))]


@pytest.mark.parametrize(
    ("source", "is_found"),
    [
        ("plan.backend == 'native'", True),
        ("'torch' != name", True),
        ("name in ('torch', 'other')", True),
        ("plan.abilities is NATIVE", True),
        ("name == TORCH.name", True),
        ("match name:\n case 'torch': pass", True),
        ("'torch' in sys.modules", False),
        ("settings.backend == 'auto'", False),
    ],
)
def test_a_comparison_is_recognized(source, is_found):
    assert bool(name_comparisons(source)) == is_found


def test_nothing_above_the_backends_compares_their_names():
    files = [*(ROOT / "engine").rglob("*.py"), *(ROOT / "gui").rglob("*.py")]
    assert len(files) > 100
    found = [
        f"{path.relative_to(ROOT)}:{line}"
        for path in files
        if not path.is_relative_to(ROOT / "engine/numadeck/backends")
        for line in name_comparisons(path.read_text(encoding="utf-8"))
    ]
    assert not found, "Ask `abilities` or the executor instead."


@pytest.mark.parametrize("name", NAMES)
def test_every_backend_has_abilities_and_costs(name):
    assert executor_named(name).abilities is ResolvedDevice(backend=name).abilities
    assert set(ABILITIES[name].own_settings) <= set(Settings.__struct_fields__)


def test_a_setting_without_effect_says_who_uses_it():
    assert TORCH.why_unused("nodes") == "Only the native backend uses this."
    assert NATIVE.why_unused("compile") == "Only the torch backend uses this."
    assert NATIVE.why_unused("nodes") == TORCH.why_unused("context") == ""


@pytest.mark.parametrize(
    ("device", "shards"),
    [(ResolvedDevice(), (0, 1)), (ResolvedDevice("cuda:1", "cuda", 1, "bf16", "torch"), (0,))],
)
def test_one_segment_covers_the_program(device, shards):
    plan = Shape(layers=3).plan(MACHINE, device)
    chosen = device.backend, device.name, device.dtype
    assert plan.segments == (Segment(0, 1 + 3 * 4 + 1, *chosen, shards),)
    assert (plan.backend, plan.device, plan.dtype) == chosen
    assert len(plan.shards) == len(shards)


def test_a_format_without_kernels_is_widened_or_refused(monkeypatch):
    source = Shape(encodings={"down": "q4_k", "up": "q4_0"})

    def formats():
        return {each.role: each.format for each in source.plan(MACHINE).weights}

    assert (formats()["down"], formats()["up"]) == ("q4_k", "q4_0")
    fewer = replace(NATIVE, formats=NATIVE.formats - {"q4_k", "q8align"})
    monkeypatch.setitem(ABILITIES, "native", fewer)
    assert (formats()["down"], formats()["up"]) == ("q8_0", "q4_0")
    assert "q8align" not in {each.quant for each in source.review(MACHINE).formats}
    with pytest.raises(SettingsError, match="no kernels for q8align"):
        source.plan(MACHINE, head_quant="q8align")


def test_planning_imports_no_executor():
    script = (
        "import sys\n"
        "from numadeck.hardware.devices import ResolvedDevice\n"
        "from tests.planning import machines, shapes\n"
        f"for name in {NAMES}:\n"
        "    shapes.Shape().review(machines.two_sockets(), ResolvedDevice(backend=name))\n"
        "assert not {'torch', 'numadeck._native', 'numadeck.backends'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
