"""How a family is found in a GGUF file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from numadeck.architectures.gguf.config import common_config
from numadeck.architectures.gguf.file import GgufFile, Values
from numadeck.architectures.gguf.names import GGUF_NAMES
from numadeck.architectures.names import GgufHabits
from numadeck.architectures.spec import DecoderSpec

INTERLEAVED = GgufHabits(interleaves_heads=True)


@dataclass(frozen=True)
class Gguf:
    """The file becomes the config that it was made from, and the family describes that."""

    architecture: str
    # What the common keys do not say, given what they do.
    config: Callable[[GgufFile, Values], Values] | None = None
    keys: Mapping[str, str] = field(default_factory=dict)  # By config key, those that are copied.
    habits: GgufHabits = field(default_factory=GgufHabits)
    modules: Mapping[str, str] = field(default_factory=dict)
    # Where the file differs from its source in more than names.
    adapt: Callable[[DecoderSpec, GgufFile], DecoderSpec] | None = None
    # Tells apart the families that share an architecture.
    matches: Callable[[GgufFile], object] | None = None

    def read_config(self, file: GgufFile) -> Values:
        config = common_config(file) | file.copied(self.keys)
        return config | (self.config(file, config) if self.config else {})

    def adapted(self, spec: DecoderSpec, file: GgufFile) -> DecoderSpec:
        names = replace(GGUF_NAMES.renamed(**self.modules), gguf=self.habits)
        spec = replace(spec, names=names, spare_layers=file.spare_layers)
        spec = self.adapt(spec, file) if self.adapt else spec
        prediction = spec.prediction if file.spare_layers else None
        return replace(spec, prediction=prediction and replace(prediction, base=None, layer=None))
