"""How settings and sampling options word what is wrong with them."""

from collections.abc import Sequence

from numadeck.errors import SettingsError


def unusable(name: str, value: object, wanted: str) -> SettingsError:
    return SettingsError(
        f"{name} cannot be {value!r}.", f"For {name}, give {wanted}.", setting=name
    )


def joined(problems: Sequence[SettingsError]) -> SettingsError:
    """One error that tells them all, and blames the first setting among them."""
    return SettingsError(
        " ".join(problem.cause for problem in problems),
        " ".join(problem.remedy for problem in problems),
        setting=next((problem.setting for problem in problems if problem.setting), None),
    )
