"""Which settings an edit takes back, because they were chosen for another model or format.

`untuned` is what the settings would be without Tune's choices, or None if it made none.
"""

from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from numadeck.errors import SettingsError
from numadeck.settings import Settings
from numadeck.settings.parser import parse_settings

# A risk that was accepted, and counts of its layers.
_FOR_ONE_MODEL = dict.fromkeys(("overcommit", "cpu_experts", "device_layers", "host_layers"))


def differences(one: Settings, other: Settings) -> set[str]:
    names = Settings.__struct_fields__
    return {name for name in names if getattr(one, name) != getattr(other, name)}


def before_tuning(own: Settings, tuned: Settings) -> Settings:
    """A search from the history may be of another model than the panels hold."""
    given = ("model", "task", "pooling", "context", "overcommit")
    own = own if own.model == tuned.model else replace(own, draft=tuned.draft)
    return replace(own, **{name: getattr(tuned, name) for name in given})


def apply_edit(
    values: Mapping[str, object], settings: Settings, untuned: Settings | None
) -> tuple[Settings, Settings | None]:
    """Both after the edit. Raises `SettingsError` if it is not valid."""
    edited = parse_settings(values, settings)
    is_another_model = edited.model != settings.model
    if is_another_model:
        values = {**_FOR_ONE_MODEL, **values}
        edited = parse_settings(values, settings)
    if untuned is None:
        return edited, None
    untuned = replace(untuned, **{name: getattr(edited, name) for name in values})
    if is_another_model:
        with suppress(SettingsError):  # Edits since may rest on one of Tune's choices.
            return parse_settings({}, untuned), None
    if is_another_model or edited.quant != settings.quant:
        edited = replace(edited, head_quant=untuned.head_quant)
    return edited, None if is_another_model or edited == untuned else untuned
