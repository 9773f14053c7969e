"""Finds each part of a decoder among the stored tensors, packed or not."""

from collections.abc import Mapping

from numadeck.architectures.ledger import Ledger
from numadeck.architectures.names import Packed, TensorNames
from numadeck.architectures.operations import Linear, Norm
from numadeck.architectures.spec import NormSpec
from numadeck.architectures.weights import Source, Transform, Weight
from numadeck.settings import Role

Runs = tuple[tuple[int, int], ...]

_ROLES: dict[str, Role] = {
    "query": "query", "query_latent": "query", "key": "key", "latent": "key", "value": "value",
    "output": "output", "gate": "gate", "up": "up", "down": "down",
    "shared_gate": "gate", "shared_up": "up", "shared_down": "down",
}  # fmt: skip


class Binder:
    """Makes the weights of one layer, or with `layer` None those outside the layers."""

    def __init__(self, ledger: Ledger, names: TensorNames, base: str, layer: int | None) -> None:
        self.ledger = ledger
        self.names = names
        self.layer = layer
        self.prefix = base if layer is None else base + names.layer.format(layer)

    def weight(self, part: str, role: Role, shape: tuple[int, ...], *sources: Source) -> Weight:
        name = part if self.layer is None else f"layers.{self.layer}.{part}"
        return Weight(name, role, self.layer, shape, sources)

    def tensor(self, part: str, shape: tuple[int, ...], suffix: str = ".weight") -> str:
        """The name of a part's own tensor, which is now needed."""
        return self.ledger.need(self.prefix + self.names.modules[part] + suffix, shape)

    def norm(self, part: str, width: int, spec: NormSpec) -> Norm:
        transform: Transform = "add_one" if spec.stored_minus_one else "none"
        source = Source(self.tensor(part, (width,)), transform=transform)
        bias = None
        if spec.centered:
            stored = Source(self.tensor(part, (width,), ".bias"))
            bias = self.weight(f"{part}.bias", "bias", (width,), stored)
        return Norm(self.weight(part, "norm", (width,), source), spec.epsilon, bias, spec.centered)

    def linear(self, part: str, rows: int, columns: int, bias: bool = False) -> Linear:
        return self.linears({part: rows}, columns, bias)[part]

    def linears(self, rows: Mapping[str, int], columns: int, bias: bool) -> dict[str, Linear]:
        """Parts that read the same input, and so may be stored packed."""
        linears = {}
        for part, count in rows.items():
            module, stored_rows, runs = self._locate(part, rows)
            shape = (columns, stored_rows) if self.names.transposed else (stored_rows, columns)
            tensor = self.ledger.need(f"{self.prefix}{module}.weight", shape)
            source = Source(tensor, runs, stored_transposed=self.names.transposed)
            offsets = None
            if self._has_bias(module, bias):
                tensor = self.ledger.need(f"{self.prefix}{module}.bias", (stored_rows,))
                offsets = self.weight(f"{part}.bias", "bias", (count,), Source(tensor, runs))
            weight = self.weight(part, _ROLES[part], (count, columns), source)
            linears[part] = Linear(weight, offsets)
        return linears

    def router(self, experts: int, columns: int) -> Linear:
        tensor = self.ledger.first_stored(*(self.prefix + name for name in self.names.routers))
        source = Source(self.ledger.need(tensor, (experts, columns)))
        return Linear(self.weight("router", "router", (experts, columns), source))

    def experts(self, count: int, width: int, hidden: int) -> tuple[Weight, Weight, Weight]:
        """The gate, up and down stacks."""
        stored, prefix = self.ledger.stored, self.prefix
        names = next(
            (
                names
                for names in self.names.experts
                if any(prefix + names.gate.format(expert) in stored for expert in range(count))
            ),
            self.names.experts[0],
        )

        def stack(role: Role, name: str, rows: int, columns: int) -> Weight:
            is_shared = role != "down" and names.gate == names.up
            stored_rows = 2 * rows if is_shared else rows
            first = rows if is_shared and role == "up" else 0
            if names.are_stacked:
                tensor = self.ledger.need(prefix + name, (count, stored_rows, columns))
                starts = range(first, count * stored_rows, stored_rows)
                sources = [Source(tensor, ((start, start + rows),)) for start in starts]
            else:
                runs = ((first, first + rows),) if is_shared else None
                shape, pattern, need = (stored_rows, columns), prefix + name, self.ledger.need
                sources = [Source(need(pattern.format(at), shape), runs) for at in range(count)]
            return self.weight(f"experts.{role}", role, (rows, columns), *sources)

        return (
            stack("gate", names.gate, width, hidden),
            stack("up", names.up, width, hidden),
            stack("down", names.down, hidden, width),
        )

    def _locate(self, part: str, rows: Mapping[str, int]) -> tuple[str, int, Runs | None]:
        """The module that holds a part, its row count, and the part's rows within it."""
        found = self.names.packed.packed_of(part)
        if found is None or not self._is_stored_packed(found[0]):
            return self.names.modules[part], rows[part], None
        packed, index = found
        shares = [rows[name] // packed.groups for name in self.names.packed.parts_of(packed.module)]
        total = sum(shares) * packed.groups
        starts = range(sum(shares[:index]), total, sum(shares))
        return packed.module, total, tuple((start, start + shares[index]) for start in starts)

    def _is_stored_packed(self, packed: Packed) -> bool:
        def is_stored(module: str | None) -> bool:
            return f"{self.prefix}{module}.weight" in self.ledger.stored

        if is_stored(packed.module):
            return True
        if any(is_stored(self.names.modules.get(part)) for part in packed.parts):
            return False
        return packed.is_usual

    def _has_bias(self, module: str, is_configured: bool) -> bool:
        """Like transformers, use a bias only where config and tensors agree on it."""
        ledger, name = self.ledger, f"{self.prefix}{module}.bias"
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
