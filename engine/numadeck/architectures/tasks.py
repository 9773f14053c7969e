"""Which task a checkpoint is for, and the score head that classifying and rewarding add."""

from dataclasses import replace

from numadeck.architectures.binding import Binder
from numadeck.architectures.config import Config
from numadeck.architectures.operations import HIDDEN, FeedForward, Linear, Multiply, Project
from numadeck.architectures.program import Head, Program
from numadeck.architectures.weights import Source
from numadeck.errors import UnsupportedModelError
from numadeck.settings import Role, Task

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
SCORE_MODULES = ("score", "classifier", "classifier_head", "v_head.summary", "cls")
# Qwen2's reward models score with two layers and a ReLU between them.
_DEEP_INPUT, _DEEP_OUTPUT = "score.0", "score.2"
# An encoder's have a tanh between them. By the name of the second, that of the first.
_POOLED_OUTPUTS = {"classifier.out_proj": "classifier.dense", "cls.output": "cls"}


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


def with_score_head(
    program: Program, task: Task, label_count: int | None, binder: Binder, has_pooler: bool
) -> Program:
    """Without a `label_count` from the config, the stored head decides it."""
    ledger, hidden = binder.ledger, program.hidden_size
    modules = (*SCORE_MODULES, _DEEP_OUTPUT, *_POOLED_OUTPUTS)
    tensor = ledger.first_stored(*(f"{module}.weight" for module in modules))
    stored = ledger.stored.get(tensor)
    if stored is None and ledger.has_headers:
        raise UnsupportedModelError(
            f"The task {task!r} needs a score head, but {tensor} is missing.",
            "Choose a checkpoint trained for it, or the task 'generate' or 'embed'.",
        )

    def linear(module: str, part: str, role: Role, rows: int) -> Linear:
        source = Source(ledger.need(f"{module}.weight", (rows, hidden)))
        bias = None
        if (name := f"{module}.bias") in ledger.stored:
            bias = binder.weight(
                f"{part}.bias", "bias", (rows,), Source(ledger.need(name, (rows,)))
            )
        return Linear(binder.weight(part, role, (rows, hidden), source), bias)

    module = tensor.removesuffix(".weight")
    if module == _DEEP_OUTPUT:
        # The only operation with an activation ends in a matrix, so that one changes nothing.
        up = linear(_DEEP_INPUT, "score_up", "up", hidden)
        same = replace(up.weight.sources[0], transform="identity")
        down = Linear(binder.weight("score_down", "down", (hidden, hidden), same))
        layer = FeedForward(HIDDEN, HIDDEN, up, down, "relu")
        program = replace(program, epilogue=(*program.epilogue, layer))
    elif has_pooler:
        pooler = _POOLED_OUTPUTS.get(module) or binder.prefix + binder.names.modules["pooler"]
        pooling = Project(HIDDEN, (("pooled", linear(pooler, "pooler", "up", hidden)),))
        epilogue = (*program.epilogue, pooling, Multiply(HIDDEN, None, "pooled", "tanh"))
        program = replace(program, buffers={**program.buffers, "pooled": hidden}, epilogue=epilogue)
    stored_rows = stored.shape[0] if stored and stored.shape else None
    rows = label_count or stored_rows or (2 if task == "classify" else 1)
    return replace(program, head=Head(linear(module, "head", "head", rows)))
