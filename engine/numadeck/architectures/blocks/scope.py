"""What the parts of a layer are lowered with."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from numadeck.architectures.binding import Binder
from numadeck.architectures.lookups import Lookup
from numadeck.architectures.operations import HIDDEN, Linear, Norm, Project, Rotation
from numadeck.architectures.rope import Rope
from numadeck.architectures.spec import DecoderSpec, NormSpec


@dataclass
class Workspace:
    """What all layers share."""

    buffers: dict[str, int]
    ropes: list[Rope] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)


@dataclass(frozen=True)
class Scope:
    spec: DecoderSpec
    binder: Binder
    workspace: Workspace

    @property
    def hidden(self) -> int:
        return self.spec.hidden_size

    def buffer(self, name: str, width: int) -> str:
        """Layers of other widths get buffers of their own."""
        buffers = self.workspace.buffers
        if buffers.setdefault(name, width) != width:
            return self.buffer(f"{name}@{width}", width)
        return name

    def width(self, buffer: str) -> int:
        return self.workspace.buffers[buffer]

    def norm(self, part: str, spec: NormSpec | None = None) -> Norm:
        """Of the stream's width."""
        return self.binder.norm(part, self.hidden, spec or self.spec.norm)

    def rotation(self, rope: Rope | None, offset: int, adjacent_pairs: bool) -> Rotation | None:
        if rope is None:
            return None
        ropes = self.workspace.ropes
        if rope not in ropes:
            ropes.append(rope)
        return Rotation(ropes.index(rope), rope.width, offset, adjacent_pairs)

    def project(
        self, source: str, linears: Mapping[str, Linear], norm: Norm | None = None
    ) -> tuple[Project, dict[str, str]]:
        """Each part into a buffer of its own, and the buffers by part."""
        targets = {part: self.buffer(part, each.weight.rows) for part, each in linears.items()}
        outputs = tuple((targets[part], each) for part, each in linears.items())
        return Project(source, outputs, norm), targets

    def finish(self, source: str, part: str, target: str, bias: bool = False) -> Project:
        """A branch's last projection, which adds to the stream if that is its target."""
        linear = self.binder.linear(part, self.hidden, self.width(source), bias)
        scale = self.spec.residual_scale
        return Project(source, ((target, linear),), scale=scale, accumulate=target == HIDDEN)
