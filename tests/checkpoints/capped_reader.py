"""Opens and reads models in a process with little memory, and prints what became of each."""

import json
import math
import resource
import sys
import traceback

from numadeck.checkpoints.opening import open_checkpoint
from numadeck.errors import NumadeckError
from numadeck.monitor import Monitor

CAP_BYTES = 768 << 20


def use(model):
    checkpoint = open_checkpoint(model, Monitor())
    for name, info in checkpoint.tensors.items():
        rows = min(math.prod(info.shape[:-1]), 64)
        checkpoint.read_rows(name, 0, rows)
        if info.encoding in {"q4_0", "q4_1"}:
            checkpoint.read_blocks(name, 0, rows)
    if tokenizer := checkpoint.load_text(Monitor()).tokenizer:
        tokenizer.decode([*tokenizer.encode("Hello 你好"), *range(400)])


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
    outcomes = {}
    for model in sys.stdin.read().splitlines():
        try:
            use(model)
            outcomes[model] = "read"
        except NumadeckError as error:
            outcomes[model] = f"refused: {error}"
        except BaseException:
            outcomes[model] = f"crashed: {traceback.format_exc()}"
    print(json.dumps(outcomes))
