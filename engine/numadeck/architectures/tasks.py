"""Which task a checkpoint is for, and the score head that classifying and rewarding add."""

from numadeck.architectures.binding import Binder
from numadeck.architectures.config import Config
from numadeck.architectures.operations import Linear
from numadeck.architectures.program import Head
from numadeck.architectures.weights import Source
from numadeck.errors import UnsupportedModelError
from numadeck.settings import Task

# An architecture's name is its family's stem and one of these. Longer ones come first.
TASK_SUFFIXES: dict[str, Task] = {
    "ForCausalLM": "generate",
    "LMHeadModel": "generate",
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "reward",
    "ForProcessRewardModel": "reward",
    "ForRewardModel": "reward",
    "Model": "embed",
}
SCORE_MODULES = ("score", "classifier", "classifier_head", "v_head.summary")


def task_named_by(architecture: str) -> Task:
    endings = TASK_SUFFIXES.items()
    return next((task for end, task in endings if architecture.endswith(end)), "generate")


def configured_labels(config: Config) -> tuple[str, ...] | None:
    if names := config.optional(dict[int, str], "id2label"):
        return tuple(names[index] for index in sorted(names))
    count = config.optional_size("num_labels")
    return numbered_labels(count) if count else None


def numbered_labels(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{index}" for index in range(count))


def score_head(task: Task, label_count: int | None, hidden: int, binder: Binder) -> Head:
    """Without a `label_count` from the config, the stored head decides it."""
    ledger = binder.ledger
    tensor = ledger.first_stored(*(f"{module}.weight" for module in SCORE_MODULES))
    stored = ledger.stored.get(tensor)
    if stored is None and ledger.has_headers:
        raise UnsupportedModelError(
            f"The task {task!r} needs a score head, but {tensor} is missing.",
            "Choose a checkpoint trained for it, or the task 'generate' or 'embed'.",
        )
    stored_rows = stored.shape[0] if stored and stored.shape else None
    rows = label_count or stored_rows or (2 if task == "classify" else 1)
    shape = (rows, hidden)
    weight = binder.weight("head", "head", shape, Source(ledger.need(tensor, shape)))
    bias = None
    if (name := tensor.removesuffix("weight") + "bias") in ledger.stored:
        bias = binder.weight("head.bias", "bias", (rows,), Source(ledger.need(name, (rows,))))
    return Head(Linear(weight, bias))
