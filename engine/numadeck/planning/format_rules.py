"""The format of each weight and of the KV cache."""

from numadeck.architectures.operations import Embed
from numadeck.architectures.program import Program
from numadeck.architectures.weights import Weight
from numadeck.checkpoints.checkpoint import Checkpoint
from numadeck.errors import SettingsError
from numadeck.formats import FORMATS, PLAIN_FORMATS, Format, KvFormat
from numadeck.hardware.devices import ResolvedDevice
from numadeck.planning.executors import executor_named
from numadeck.settings import Settings

MIXED = "mixed"  # The source encoding of a stack whose matrices differ.

_UNQUANTIZED = {*PLAIN_FORMATS, "f64", "fp64"}
_SCORE_HEAD_PARAMETERS = 1 << 20


class FormatRules:
    """Applies `quant`, `head_quant` and `kv` to one model."""

    def __init__(
        self, checkpoint: Checkpoint, program: Program, settings: Settings, device: ResolvedDevice
    ) -> None:
        self._program = program
        self._settings = settings
        self._usable = device.abilities.formats
        for name, asked in (("quant", settings.quant), ("head_quant", settings.head_quant)):
            if asked != "auto" and asked not in self._usable:
                raise SettingsError(
                    f"The {device.backend} backend has no kernels for {asked}.",
                    "Choose another format or backend.",
                    setting=name,
                )
        tensors = checkpoint.tensors
        self._encodings = {
            weight: {tensors[source.tensor].encoding for source in weight.sources}
            for weight in program.weights
        }
        self._positions = {op.positions for op in program.prologue if isinstance(op, Embed)}
        is_quantized = any(
            not found <= _UNQUANTIZED
            for weight, found in self._encodings.items()
            if not weight.is_vector
        )
        # None keeps what the source has.
        self.quant: Format | None
        if settings.quant != "auto":
            self.quant, self.quant_reason = settings.quant, "chosen explicitly"
        elif settings.weight_budget:
            self.quant, self.quant_reason = "q3_k", "each as good as weight_budget allows"
        elif is_quantized:
            self.quant, self.quant_reason = None, self._keeping()
        elif checkpoint.keeps_formats:
            self.quant, self.quant_reason = None, "this kind of file keeps its formats"
        else:
            self.quant, self.quant_reason = executor_named(device.backend).default_quant(device)

    @property
    def head_reason(self) -> str:
        if self._settings.head_quant != "auto":
            return "chosen explicitly"
        if self.quant and FORMATS[self.quant].bits < 6:
            return "so few bits would cost the most quality here"
        return "the same as the layers" if self.quant else self.quant_reason

    @property
    def kv(self) -> tuple[KvFormat, str]:
        if self._settings.kv != "auto":
            return self._settings.kv, "chosen explicitly"
        if self.quant == "fp32":
            return "fp32", "the weights are fp32"
        return "fp16", "half the memory of fp32"

    def source_encoding(self, weight: Weight) -> str:
        found = self._encodings[weight]
        return next(iter(found)) if len(found) == 1 else MIXED

    def format(self, weight: Weight) -> Format:
        return FORMATS[self._wanted(weight)].for_width(weight.columns)

    def _wanted(self, weight: Weight) -> Format:
        if weight.is_vector or weight.role == "router" or weight in self._positions:
            return "fp32"
        if weight.role not in ("embedding", "head"):
            return self.quant or self._kept(weight)
        if self._is_score_head(weight):
            return "fp32"
        if self._settings.head_quant != "auto":
            return self._settings.head_quant
        if self.quant and FORMATS[self.quant].bits < 6:
            is_wide = FORMATS[self.quant].fallback is not None
            return self._kept_blocks(weight) or ("q6_k" if is_wide else "q8_0")
        return self.quant or self._kept(weight)

    def _keeping(self) -> str:
        quantized = (w for w, found in self._encodings.items() if not found <= _UNQUANTIZED)
        lost = (w for w in quantized if not w.is_vector and w.role != "router")
        if widened := sorted({self.source_encoding(w) for w in lost if not self._kept_blocks(w)}):
            return f"the source's own, except that {' and '.join(widened)} tensors become q8_0"
        return "a quantized source keeps its formats"

    def _is_score_head(self, weight: Weight) -> bool:
        return (
            weight.role == "head"
            and weight.rows != self._program.vocabulary
            and weight.parameters <= _SCORE_HEAD_PARAMETERS
        )

    def _kept(self, weight: Weight) -> Format:
        if self._encodings[weight] <= _UNQUANTIZED:
            return FORMATS.get(self.source_encoding(weight), FORMATS["fp32"]).name
        return self._kept_blocks(weight) or "q8_0"

    def _kept_blocks(self, weight: Weight) -> Format | None:
        """Blocks run along rows, so they survive only where whole rows are copied."""
        stored = FORMATS.get(self.source_encoding(weight))
        if stored is None or stored.is_plain or stored.name not in self._usable:
            return None
        return stored.name if all(source.is_as_stored for source in weight.sources) else None
