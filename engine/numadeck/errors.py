"""The failures that numadeck reports."""


class NumadeckError(Exception):
    """A failure with a cause and, where they exist, a remedy and the name of a setting to blame."""

    def __init__(self, cause: str, remedy: str = "", *, setting: str | None = None) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy
        self.setting = setting

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}".strip()


class SettingsError(NumadeckError):
    """An option has a value that cannot be used."""


class CheckpointError(NumadeckError):
    """A model cannot be found, fetched or read."""


class UnsupportedModelError(CheckpointError):
    """A model is readable, but needs something that numadeck does not implement."""


class DeviceError(NumadeckError):
    """A device or instruction set is absent or failed."""


class FitError(NumadeckError):
    """A model does not fit in memory."""


class PromptError(NumadeckError):
    """An input cannot be given to this model."""


class ContextError(PromptError):
    """An input has more tokens than the context holds."""


class NumericError(NumadeckError):
    """Weights or results are not finite, or overflow their format."""


class StorageError(NumadeckError):
    """A file of numadeck's own cannot be read or written."""


class EngineError(NumadeckError):
    """The engine process cannot be reached or has ended."""


class InstallationError(NumadeckError):
    """A library that numadeck stands on is missing or does not work."""


class CancelledError(NumadeckError):
    """The user stopped the work."""

    def __init__(self, cause: str = "Cancelled.", remedy: str = "") -> None:
        super().__init__(cause, remedy)
