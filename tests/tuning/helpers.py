import msgspec

from numadeck.monitor import Monitor
from numadeck.protocol.runs import Run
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
