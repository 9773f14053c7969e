import msgspec

from numadeck.formats import FORMATS
from numadeck.hardware.devices import resolve_device
from numadeck.hardware.topology import read_topology
from numadeck.monitor import Monitor
from numadeck.planning.estimate import AttentionSpeed, FormatSpeed, MachineSpeeds
from numadeck.protocol.runs import Run
from numadeck.records.speeds import store_speeds
from numadeck.settings import Settings


class Listener(Monitor):
    def __init__(self):
        super().__init__()
        self.warnings, self.stages = [], set()

    def warn(self, message):
        self.warnings.append(message)

    def progress(self, stage, done, total, unit="bytes"):
        self.stages.add(stage)


def a_run(id="abc", **changes):
    metrics, samples = {"decode_tps": 50.0}, {"decode_tps": (49.0, 51.0)}
    run = Run(id, "bench", 1.0, "m", False, Settings(), {}, "a machine", "0", metrics, samples)
    return msgspec.structs.replace(run, **changes)


def describe_a_machine(gbps=10.0):
    """Stores speeds as a measurement would: memory alone limits decoding."""
    formats = {
        name: FormatSpeed(row.bits_per_weight / 8e9 / gbps, 1e-11, row.bits_per_weight / 8e9 / gbps)
        for name, row in FORMATS.items()
    }
    topology, attention = read_topology(), AttentionSpeed(1e-9 / gbps, 0)
    speeds = MachineSpeeds(1, 1, formats, attention, attention, 0, 0, None)
    store_speeds(speeds, topology, resolve_device(Settings(device="cpu")), "auto")
