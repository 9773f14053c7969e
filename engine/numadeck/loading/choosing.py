"""Which of the files in a folder or repository would fit."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from numadeck.checkpoints.choices import ModelChoice
from numadeck.errors import CancelledError, NumadeckError
from numadeck.loading.inspection import inspect_settings, preview_load
from numadeck.monitor import Monitor
from numadeck.planning.fit import Credit
from numadeck.protocol.preview import ChoiceFit
from numadeck.settings import Settings

_AT_ONCE = 4


def fit_choices(
    choices: Sequence[ModelChoice],
    settings: Settings,
    monitor: Monitor,
    credit: Credit | None = None,
) -> Iterator[ChoiceFit]:
    """Plans each from its own header: a file's size misleads, because some types are widened."""

    def fit_of(choice: ModelChoice) -> ChoiceFit:
        monitor.check()
        try:
            own = replace(settings, model=choice.model)
            fit = preview_load(
                inspect_settings(own, monitor), own, credit, monitor=monitor
            ).review.fit
        except CancelledError:
            raise
        except NumadeckError as error:
            return ChoiceFit(choice, problem=error.cause)
        return ChoiceFit(choice, fit.weight_bytes, fit.peak_bytes, fit.fits)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        yield from pool.map(fit_of, choices)
