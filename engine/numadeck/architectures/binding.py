"""Finds each part of a decoder among the stored tensors, packed or not."""

import math
from collections.abc import Mapping
from dataclasses import replace

from numadeck.architectures.ledger import Ledger
from numadeck.architectures.names import ExpertNames, Packed, TensorNames
from numadeck.architectures.operations import Linear, Norm
from numadeck.architectures.spec import NormSpec
from numadeck.architectures.weights import Source, Transform, Weight
from numadeck.settings import Role

Runs = tuple[tuple[int, int], ...]

_PARTS: dict[Role, str] = {
    "query": "query query_latent attention_gate state_query index_query state_output_factor",
    "key": "key latent state_key index_key index_gate pooled_key pooled_gate state_input_factor "
    "ngram_key",
    "value": "value state_value state_gate state_gate_latent state_step state_step_latent "
    "state_strength ngram_value layer_input",
    "output": "output state_output joining token_joining state_joining",
    "gate": "gate shared_gate layer_input_gate",
    "up": "up shared_up experts_input pooler stream_narrowing",
    "down": "down shared_down experts_output layer_input_output stream_widening",
    # Small matrices whose results decide where everything else goes. They stay in fp32.
    "router": "router index_weights stream_openings",
}
_ROLES = {part: role for role, parts in _PARTS.items() for part in parts.split()}


class Binder:
    """Makes the weights of one layer, or with `layer` None those outside the layers.

    Where a layer has a part twice, "branch:part" tells them apart.
    """

    def __init__(self, ledger: Ledger, names: TensorNames, base: str, layer: int | None) -> None:
        self.ledger = ledger
        self.names = names
        self.base = base
        self.layer = layer
        self.prefix = base if layer is None else base + names.layer.format(layer)

    def outer(self) -> "Binder":
        return Binder(self.ledger, self.names, self.base, None)

    def weight(self, part: str, role: Role, shape: tuple[int, ...], *sources: Source) -> Weight:
        name = part if self.layer is None else f"layers.{self.layer}.{part}"
        return Weight(name, role, self.layer, shape, sources)

    def name(self, part: str, suffix: str = ".weight") -> str:
        """What a part's own tensor is called here, whether or not it is stored."""
        spellings = self.names.modules[part].split("|")
        return self.ledger.first_stored(*(self.prefix + each + suffix for each in spellings))

    def has(self, part: str, suffix: str = ".weight") -> bool:
        return part in self.names.modules and self.name(part, suffix) in self.ledger.stored

    def tensor(self, part: str, shape: tuple[int, ...], suffix: str = ".weight") -> str:
        """The name of a part's own tensor, which is now needed."""
        return self.ledger.need(self.name(part, suffix), shape)

    def values(self, part: str, shape: tuple[int, ...], suffix: str = "") -> Source:
        """A tensor that is only read as a vector."""
        stored = self.ledger.stored.get(self.name(part, suffix))
        if self.names.gguf and stored and math.prod(stored.shape) == math.prod(shape):
            shape = stored.shape
        return Source(self.tensor(part, shape, suffix))

    def vector(self, part: str, *shape: int, transform: Transform = "none") -> Weight:
        """A lone parameter, flattened."""
        source = replace(self.values(part, shape), transform=transform)
        return self.weight(part, "bias", (math.prod(shape),), source)

    def norm(self, part: str, width: int, spec: NormSpec, groups: int = 1) -> Norm:
        """With `groups`, the weight covers that many norms of `width`, side by side."""
        if spec.is_weightless:
            return Norm(None, spec.epsilon, group=width)
        shape, bias = (groups * width,), None
        source = self.values(part, shape, ".weight")
        if spec.stored_minus_one and not self.names.gguf:
            source = replace(source, transform="add_one")
        if spec.centered:
            bias = self.weight(f"{part}.bias", "bias", shape, self.values(part, shape, ".bias"))
        weight = self.weight(part, "norm", shape, source)
        return Norm(weight, spec.epsilon, bias, spec.centered, width if groups > 1 else 0)

    def linear(self, part: str, rows: int, columns: int, bias: bool = False) -> Linear:
        return self.linears({part: rows}, columns, bias)[part]

    def linears(
        self, rows: Mapping[str, int], columns: int, bias: bool = False, head_width: int = 0
    ) -> dict[str, Linear]:
        """Parts that read the same input, and so may be stored packed."""
        linears, gguf = {}, self.names.gguf
        for part, count in rows.items():
            module, stored_rows, runs = self.locate(part, rows)
            shape = (columns, stored_rows) if self.names.transposed else (stored_rows, columns)
            is_interleaved = gguf and gguf.interleaves_heads and part in ("query", "key")
            source = Source(
                self.ledger.need(self._matrix_name(module), shape),
                runs,
                interleaved_head=head_width if is_interleaved else 0,
            )
            offsets = None
            if self._has_bias(module, bias):
                stored = self.ledger.need(f"{self.prefix}{module}.bias", (stored_rows,))
                own = replace(source, tensor=stored)
                offsets = self.weight(f"{part}.bias", "bias", (count,), own)
            source = replace(source, stored_transposed=self.names.transposed)
            role = _ROLES[part.rpartition(":")[2]]
            linears[part] = Linear(self.weight(part, role, (count, columns), source), offsets)
        return linears

    def experts(
        self, count: int, width: int, outer: int, *, gated: bool, bias: bool
    ) -> tuple[Linear | None, Linear, Linear]:
        """The gate, up and down stacks."""
        stored, prefix = self.ledger.stored, self.prefix
        names = next(
            (
                names
                for names in self.names.experts
                if any(prefix + names.up.format(expert) in stored for expert in range(count))
            ),
            self.names.experts[0],
        )
        return (
            self._stack(names, "gate", (count, width, outer), bias) if gated else None,
            self._stack(names, "up", (count, width, outer), bias),
            self._stack(names, "down", (count, outer, width), bias),
        )

    def locate(self, part: str, rows: Mapping[str, int]) -> tuple[str, int, Runs | None]:
        """The module that holds a part, its row count, and the part's rows within it."""
        packed = self._packing(part, rows)
        if packed is None:
            spellings = self.names.modules[part].split("|")
            return next(filter(self._is_stored, spellings), spellings[0]), rows[part], None
        return packed.module, sum(rows[name] for name in packed.parts), packed.runs(part, rows)

    def _stack(
        self, names: ExpertNames, role: Role, shape: tuple[int, int, int], has_bias: bool
    ) -> Linear:
        (count, rows, columns), need = shape, self.ledger.need
        name = self.prefix + getattr(names, role)
        is_shared = role != "down" and names.gate == names.up
        stored_rows, every = rows * (1 + is_shared), 1 + (is_shared and names.alternate)
        first = (1 if names.alternate else rows) if is_shared and role == "up" else 0

        def rows_from(tensor: str, start: int) -> Source:
            return Source(tensor, ((start + first, start + first + every * rows),), every=every)

        if not names.are_stacked:
            tensors = [need(name.format(at), (stored_rows, columns)) for at in range(count)]
            sources = [rows_from(each, 0) if is_shared else Source(each) for each in tensors]
        elif names.transposed:
            source = rows_from(need(name, (count, columns, stored_rows)), 0)
            sources = [replace(source, stored_transposed=True, item=at) for at in range(count)]
        else:
            need(name, (count, stored_rows, columns))
            sources = [rows_from(name, at * stored_rows) for at in range(count)]
        weight = self.weight(f"experts.{role}", role, (rows, columns), *sources)
        if not has_bias:
            return Linear(weight)
        stem = name.removesuffix(".weight").removesuffix("_blocks")
        tensor = need(
            stem + (".bias" if name.endswith(".weight") else "_bias"), (count, stored_rows)
        )
        starts = range(first, count * stored_rows, stored_rows)
        source = Source(tensor, tuple((at, at + rows) for at in starts), every=every)
        return Linear(weight, self.weight(f"experts.{role}.bias", "bias", (count * rows,), source))

    def _matrix_name(self, module: str) -> str:
        """A matrix that is a lone parameter has no ".weight", which its name marks with a "!"."""
        return self.prefix + (module[:-1] if module.endswith("!") else f"{module}.weight")

    def _is_stored(self, module: str) -> bool:
        return self._matrix_name(module) in self.ledger.stored

    def _packing(self, part: str, rows: Mapping[str, int]) -> Packed | None:
        fitting = [each for each in self.names.holding(part) if set(each.parts) <= set(rows)]
        for each in fitting:
            # Some files keep a gate's rows in the module that otherwise has only the up rows.
            is_own = each.module == self.names.modules.get(each.parts[-1])
            if self._is_stored(each.module) and not (is_own and self.has(each.parts[0])):
                return each
        usual = next((each for each in fitting if each.is_usual), None)
        return None if usual is None or any(map(self.has, usual.parts)) else usual

    def _has_bias(self, module: str, is_configured: bool) -> bool:
        """Like transformers, use a bias only where config and tensors agree on it."""
        ledger, name = self.ledger, f"{self.prefix}{module}.bias"
        if self.has("selection_bias", "") and name == self.name("selection_bias", ""):
            return False
        if self.names.gguf:  # No key says which matrices have one.
            return name in ledger.stored
        if not ledger.has_headers or is_configured == (name in ledger.stored):
            return is_configured
        if name in ledger.skipped:
            return False
        if is_configured and any(other.endswith(f".{module}.bias") for other in ledger.biases):
            return True  # Other layers have it, so this one is missing.
        ledger.skipped.add(name)
        ledger.warn(
            f"The config gives {module} a bias, but none is stored; running without."
            if is_configured
            else f"The config gives {module} no bias, so the stored one is ignored."
        )
        return False
