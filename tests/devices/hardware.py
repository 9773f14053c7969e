"""Stands in for accelerators that this machine does not have."""

from numadeck.hardware.probe import DeviceFacts, Probe, Survey

GIB = 1 << 30
AMPERE = DeviceFacts("NVIDIA A100", 40 * GIB, (8, 0), supports_bf16=True)
TURING = DeviceFacts("Tesla T4", 16 * GIB, (7, 5))
ASCEND = DeviceFacts("Ascend910", 32 * GIB)
APPLE = DeviceFacts("Apple M2", 16 * GIB, supports_bf16=True)


class FakeProbe(Probe):
    """Each keyword is a kind: its devices, or why torch cannot use a promising one."""

    def __init__(self, **kinds):
        self.kinds = kinds
        self.surveyed = []

    def rule_out(self, kind):
        return None if kind in (*self.kinds, "cpu") else "no driver"

    def survey(self, kind):
        self.surveyed.append(kind)
        if kind == "cpu":
            return super().survey(kind)
        found = self.kinds.get(kind, "no driver")
        return Survey(problem=found) if isinstance(found, str) else Survey(tuple(found))

    def free_bytes(self, kind, index):
        return self.kinds[kind][index].total_bytes - GIB

    def peer_access(self, kind, index, peer):
        return self.kinds[kind][index] == self.kinds[kind][peer]
