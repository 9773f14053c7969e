"""What each executor can do, as plain data. Ask this, never an executor's name."""

import msgspec

from numadeck.formats import FORMATS
from numadeck.settings import BackendName


class Abilities(msgspec.Struct, frozen=True, kw_only=True):
    """`planning.executors` adds what each costs, and `backends.creation` starts it."""

    name: BackendName
    own_settings: tuple[str, ...]  # Those that not every executor heeds.
    formats: frozenset[str] = frozenset(FORMATS)  # Of weights.
    accelerates: bool = False  # It runs on devices other than the CPU.
    places_memory: bool = False  # It binds shards to nodes, and can prove where they are.
    exports: bool = False
    imports_torch: bool = False

    @property
    def compiles(self) -> bool:
        return self.takes("compile")

    def takes(self, setting: str) -> bool:
        return setting in self.own_settings or not _owners(setting)

    def why_unused(self, setting: str) -> str:
        """A sentence for a setting that has no effect here; else empty."""
        if self.takes(setting):
            return ""
        return f"Only the {' or '.join(_owners(setting))} backend uses this."


NATIVE = Abilities(
    name="native",
    own_settings=("isa", "nodes", "cpus", "placement", "role_placement"),
    places_memory=True,
    exports=True,
)
TORCH = Abilities(
    name="torch",
    own_settings=(
        *("dtype", "compile", "layout", "memory_fraction"),
        *("cpu_experts", "device_layers", "kernels"),
    ),
    accelerates=True,
    imports_torch=True,
)
# A model that is divided between the two.
TOGETHER = msgspec.structs.replace(
    TORCH, own_settings=NATIVE.own_settings + TORCH.own_settings, places_memory=True
)
ABILITIES = {each.name: each for each in (NATIVE, TORCH)}


def _owners(setting: str) -> list[BackendName]:
    return [name for name, each in ABILITIES.items() if setting in each.own_settings]
