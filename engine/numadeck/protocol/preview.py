"""What is known about a model before and after it loads. Plain data, safe in the window."""

from collections.abc import Iterator

import msgspec

from numadeck.architectures.summary import ModelSummary, TensorRow
from numadeck.checkpoints.choices import ModelChoice
from numadeck.hardware.advice import Advice
from numadeck.hardware.devices import ResolvedDevice
from numadeck.planning.mixing import calibratable
from numadeck.planning.review import PlanReview
from numadeck.settings import CompileMode, Settings, WeightLayout
from numadeck.settings.sampling import Sampling


class Preview(msgspec.Struct, frozen=True):
    """What loading would do, from the config and tensor headers alone."""

    settings: Settings
    name: str
    summary: ModelSummary
    tensors: tuple[TensorRow, ...]
    layout: WeightLayout  # The family's defaults, where None means off.
    download_bytes: int
    device: ResolvedDevice
    review: PlanReview
    warnings: tuple[str, ...]  # The checkpoint's and the plan's.
    pooling: str = "last"  # How `embed` pools, in words.

    @property
    def setup(self) -> dict[str, str]:
        """What the settings resolved to."""
        setup = {str(name): choice.value for name, choice in self.review.choices.items()}
        if self.settings.calibrate and calibratable(self.review.plan):
            setup["quant"] += " calibrated"
        return {
            "device": ",".join(self.device.names),
            "backend": self.device.backend,
            **setup,
            "placement": self.settings.placement,
            "batch": str(self.review.plan.batch),
            **({"draft": self.settings.draft} if self.settings.draft else {}),
        }

    def destinations(self) -> Iterator[tuple[TensorRow, str, str]]:
        """Each stored tensor, with the formats and store methods of what is made of it."""
        planned = {each.name: (each.format, each.store) for each in self.review.plan.weights}
        for row in self.tensors:
            found = [planned.get(name, ("as stored", "looked up")) for name in row.weights]
            formats, stores = (
                ", ".join(dict.fromkeys(each[at] for each in found)) for at in (0, 1)
            )
            yield row, formats, stores


class ChoiceFit(msgspec.Struct, frozen=True):
    """What one of several files would take, or why it cannot be loaded."""

    choice: ModelChoice
    weight_bytes: int = 0
    peak_bytes: int = 0
    fits: bool = False
    problem: str = ""

    @property
    def verdict(self) -> str:
        return self.problem or ("fits" if self.fits else "does not fit")


class LoadFacts(msgspec.Struct, frozen=True):
    """What only loading could tell."""

    load_s: float  # Without downloading and compiling.
    has_tokenizer: bool
    sampling: Sampling  # The model's own defaults.
    advice: tuple[Advice, ...]
    isa: str | None = None  # Native only.
    compile_s: float = 0.0
    compile_mode: CompileMode = "off"  # What really runs, after any fallback.
    fast_paths: tuple[str, ...] = ()
    reasoning_efforts: tuple[str, ...] = ()  # That its chat template tells apart, least first.
    reasoning_effort: str | None = None  # The one of those that it takes by itself.
