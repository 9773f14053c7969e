from types import SimpleNamespace

from numadeck.architectures.mapping import map_checkpoint
from numadeck.checkpoints.checkpoint import TensorInfo
from numadeck.checkpoints.opening import open_checkpoint
from numadeck.monitor import Monitor


class Warnings(Monitor):
    def __init__(self):
        super().__init__()
        self.messages = []

    def warn(self, message):
        self.messages.append(message)


def mapped(model, task="auto", monitor=None):
    return map_checkpoint(open_checkpoint(str(model.path), Monitor()), task, monitor)


def headers_only(config, shapes):
    """All that mapping looks at, for models too large to write."""
    tensors = {name: TensorInfo(name, shape, "bf16", 0) for name, shape in shapes.items()}
    return SimpleNamespace(
        name="model", config=config, tensors=tensors, ignorable=frozenset(), warnings=()
    )


def without(values, *keys):
    return {key: value for key, value in values.items() if key not in keys}
