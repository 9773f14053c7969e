"""What can be exported, and what an export wrote. Plain data, safe in the window."""

import msgspec

from numadeck.protocol.preview import Preview

# Each family's architecture in llama.cpp.
ARCHITECTURES = {
    "Llama": "llama",
    "Mistral": "llama",
    "Mixtral": "llama",
    "Qwen2": "qwen2",
    "Qwen2Moe": "qwen2moe",
    "Qwen3": "qwen3",
    "Qwen3Moe": "qwen3moe",
    "GraniteMoe": "granitemoe",
}


class ExportReport(msgspec.Struct, frozen=True):
    path: str
    size_bytes: int
    tensors: int
    types: dict[str, int]  # How many tensors have each format.
    notices: tuple[str, ...]  # Where the file differs from the loaded model.


def export_obstacle(preview: Preview) -> str | None:
    """Why a model that is loaded like this cannot be exported, if it cannot."""
    summary = preview.summary
    if summary.family not in ARCHITECTURES:
        return f"{summary.family} cannot be exported; these can: {', '.join(ARCHITECTURES)}."
    if summary.task not in ("generate", "embed"):
        return f"A head for the task {summary.task} cannot be exported."
    if preview.review.plan.shares:
        return "A model that is spread over machines cannot be exported. Load it without hosts."
    if not preview.review.plan.abilities.exports:
        return "Only the native backend's weights can be exported. Load the model on the CPU."
    return None
