"""Programs of any size with headers alone, since planning never reads a weight."""

from dataclasses import replace
from math import prod
from types import SimpleNamespace

from numadeck.architectures import operations as op
from numadeck.architectures.program import Head, Program
from numadeck.architectures.weights import Source, Weight
from numadeck.checkpoints.checkpoint import TensorInfo
from numadeck.hardware.devices import ResolvedDevice
from numadeck.planning.planner import build_plan
from numadeck.planning.review import review_plan
from numadeck.settings import Settings

# Bits for each value, from the GGUF specification.
_BITS = {
    "tq2_0": 2.0625,
    "fp32": 32,
    "q8_0": 8.5,
    "q4_0": 4.5,
    "q4_k": 4.5,
    "q5_k": 5.5,
    "q6_k": 6.5625,
    "fp8": 8,
}


class Shape:
    """A Llama-like model. `encodings` is by role or tensor name, `sources` (options) by role.

    `attentions` changes the `Attend` of some layers, by layer.
    """

    def __init__(
        self, *, layers=2, hidden=256, heads=8, kv_heads=4, width=32, inner=512, vocabulary=1000,
        experts=0, top_k=2, tied=False, labels=0, positions=0, window=None, max_context=8192,
        encoding="bf16", encodings=None, sources=None, attentions=None,
    ):  # fmt: skip
        self.checkpoint = SimpleNamespace(tensors={}, keeps_formats=False)

        def weight(role, layer, shape, count=1, name=None):
            name = name or (role if layer is None else f"layers.{layer}.{role}")
            tensors = [f"{name}.{item}" for item in range(count)]
            for tensor in tensors:
                chosen = (encodings or {}).get(tensor) or (encodings or {}).get(role, encoding)
                stored = int(prod(shape) * _BITS.get(chosen, 16) / 8)
                self.checkpoint.tensors[tensor] = TensorInfo(tensor, shape, chosen, stored)
            options = (sources or {}).get(role, {})
            return Weight(name, role, layer, shape, tuple(Source(t, **options) for t in tensors))

        def layer(at):
            def linear(role, *shape):
                return op.Linear(weight(role, at, shape))

            norm = op.Norm(weight("norm", at, (hidden,)), 1e-5)
            names = "query", "key", "value"
            attend = op.Attend(*names, "mixed", heads, kv_heads, width, width, 1.0, window=window)
            attend = replace(attend, **(attentions or {}).get(at, {}))
            rows = {
                "query": attend.heads * attend.key_width,
                "key": attend.kv_heads * attend.key_width,
                "value": attend.kv_heads * attend.value_width,
            }
            outputs = tuple((role, linear(role, size, hidden)) for role, size in rows.items())
            yield op.Project(op.HIDDEN, outputs, norm)
            yield attend
            yield op.Project("mixed", ((op.HIDDEN, linear("output", hidden, heads * width)),))
            shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
            stacks = (weight(role, at, size, experts or 1) for role, size in shapes.items())
            gate, up, down = map(op.Linear, stacks)
            if experts:
                router, routing = linear("router", experts, hidden), op.Routing(top_k)
                yield op.RouteExperts(op.HIDDEN, op.HIDDEN, router, routing, gate, up, down, "silu")
            else:
                yield op.FeedForward(op.HIDDEN, op.HIDDEN, up, down, "silu", gate)

        table = weight("embedding", None, (vocabulary, hidden))
        learned = weight("embedding", None, (positions, hidden), 1, "places") if positions else None
        head = table if tied else weight("head", None, (labels or vocabulary, hidden))
        widths = dict.fromkeys(("query", "mixed"), heads * width)
        widths |= dict.fromkeys(("key", "value"), kv_heads * width)
        final = op.Norm(weight("norm", None, (hidden,)), 1e-5)
        self.program = Program(
            hidden,
            {op.HIDDEN: hidden, **widths},
            prologue=(op.Embed(op.HIDDEN, table, positions=learned),),
            layers=tuple(tuple(layer(at)) for at in range(layers)),
            epilogue=(op.Normalize(op.HIDDEN, op.HIDDEN, final),),
            head=Head(op.Linear(head)),
            max_context=positions or max_context,
        )

    def plan(self, topology, device=None, formats=None, **settings):
        arguments = self.checkpoint, self.program, Settings(**settings), topology
        return build_plan(*arguments, device or ResolvedDevice(), formats)

    def review(self, topology, device=None, credit=None, draft=None, **settings):
        arguments = self.checkpoint, self.program, Settings(**settings), topology
        beside = draft and (draft.checkpoint, draft.program)
        return review_plan(*arguments, device or ResolvedDevice(), credit, draft=beside)


def eight_billion():
    """Llama 3 8B."""
    sizes = {"hidden": 4096, "heads": 32, "kv_heads": 8, "width": 128, "inner": 14336}
    return Shape(layers=32, vocabulary=128256, max_context=131072, **sizes)


def seven_billion_windowed():
    """Mistral 7B v0.1, with a longer context."""
    sizes = {"hidden": 4096, "heads": 32, "kv_heads": 8, "width": 128, "inner": 14336}
    return Shape(layers=32, vocabulary=32000, window=4096, max_context=131072, **sizes)


def seventy_billion():
    """Llama 3 70B."""
    sizes = {"hidden": 8192, "heads": 64, "kv_heads": 8, "width": 128, "inner": 28672}
    return Shape(layers=80, vocabulary=128256, **sizes)


def thirty_billion_experts():
    """Qwen3 30B-A3B."""
    sizes = {"hidden": 2048, "heads": 32, "kv_heads": 4, "width": 128, "inner": 768}
    return Shape(layers=48, vocabulary=151936, experts=128, top_k=8, **sizes)
