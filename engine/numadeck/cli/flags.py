"""The flags that commands share, declared once."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NewType, cast

import msgspec
import typer

from numadeck.cli.exits import UsageError, checking_flags
from numadeck.cli.terminal import TerminalMonitor, run_interruptibly
from numadeck.monitor import Monitor
from numadeck.protocol.bench_report import Workload
from numadeck.settings import SETTINGS, Settings
from numadeck.settings.parser import parse_settings
from numadeck.settings.readers import OneOf, Switch
from numadeck.settings.sampling import SAMPLING_OPTIONS, SamplingKeywords, parse_sampling
from numadeck.settings.sizes import Size

# Only the settings that the user gave, validated.
GivenSettings = NewType("GivenSettings", dict[str, object])
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
WORKLOAD_HELP = {
    "prefill": "Prompt tokens; 0 skips.",
    "decode": "Decoded tokens; 0 skips.",
    "depth": "Tokens already in the cache.",
    "repeats": "How often to measure.",
    "warm_up": "Run once, briefly, before measuring.",
    "users": "Sequences that run together. The rates count them all.",
}


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Fills in a command's parameters by their types.

    `Settings` and `GivenSettings` become the settings flags, joined by the command's own `model`
    parameter if it has one. `SamplingKeywords` becomes the sampling flags, and `Workload` those of
    a benchmark. A `Monitor` shows progress and is cancelled by Ctrl-C.
    """
    own = list(inspect.signature(function).parameters.values())
    filled = {
        each.annotation: each.name
        for each in own
        if each.annotation in (Settings, GivenSettings, SamplingKeywords, Workload, Monitor)
    }
    setting_flags = list(_setting_flags()) if filled.keys() & {Settings, GivenSettings} else []
    sampling_flags = list(_sampling_flags()) if SamplingKeywords in filled else []
    workload_flags = list(_workload_flags()) if Workload in filled else []
    needs_model = any(each.name == "model" and each.default is each.empty for each in own)

    @functools.wraps(function)
    def invoke(**values: Any) -> None:
        given = _take_given(values, setting_flags)
        if setting_flags and values.get("model") is not None:
            given["model"] = values["model"]
        if (profile := given.pop("profile", None)) is not None:
            from numadeck.records.local_profiles import with_profile

            given = with_profile(str(profile), given, TerminalMonitor())
        if needs_model:
            if "model" not in given:
                raise UsageError("No model was given.", "Name one, or give --profile.")
            values["model"] = given["model"]
        sampling = cast(SamplingKeywords, _take_given(values, sampling_flags))
        with checking_flags():
            settings = parse_settings(given)
            parse_sampling(sampling)  # The model's own defaults join them once it has loaded.
            if workload_flags:
                values[filled[Workload]] = Workload(**_take_given(values, workload_flags))
        parsed = {Settings: settings, GivenSettings: given, SamplingKeywords: sampling}
        values |= {name: parsed[kind] for kind, name in filled.items() if kind in parsed}
        if Monitor in filled:
            run_interruptibly(lambda monitor: function(**values, **{filled[Monitor]: monitor}))
        else:
            function(**values)

    kept = []
    for each in own:
        if each.annotation is Workload:
            kept += workload_flags
        elif each.name not in filled.values():
            # Keywords may come in any order, which lets a profile's model replace the argument.
            default = None if each.name == "model" and needs_model else each.default
            kept.append(each.replace(kind=each.KEYWORD_ONLY, default=default))
    parameters = [*kept, *sampling_flags, *setting_flags]
    invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    invoke.__annotations__ = {each.name: each.annotation for each in parameters}
    return invoke


def model_argument() -> Any:
    return typer.Argument(metavar=SETTINGS["model"].metavar, help=SETTINGS["model"].help)


def _take_given(values: dict[str, Any], flags: list[inspect.Parameter]) -> dict[str, Any]:
    return {flag.name: value for flag in flags if (value := values.pop(flag.name)) is not None}


def _flag(name: str, kind: Any, panel: str, help: str, metavar: str | None) -> inspect.Parameter:
    spelling = "--" + name.replace("_", "-")
    if kind is bool:  # A profile may have turned it on.
        spelling += f"/--no-{spelling[2:]}"
    option = typer.Option(spelling, metavar=metavar, help=help, rich_help_panel=panel)
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _setting_flags() -> Iterable[inspect.Parameter]:
    yield _flag(
        "profile", str, "Model", "Start from these saved settings, by name or path.", "NAME"
    )
    for name, setting in SETTINGS.items():
        if name != "model":  # It is the commands' argument.
            reader = setting.reader
            values = f" Give {reader.wanted}." if isinstance(reader, OneOf | Size) else ""
            kind = bool if isinstance(reader, Switch) else str
            yield _flag(name, kind, setting.group, setting.help + values, setting.metavar)


def _sampling_flags() -> Iterable[inspect.Parameter]:
    for name, option in SAMPLING_OPTIONS.items():
        kind = option.rule.kind
        metavar = "NUMBER" if kind in (int, float) else "TEXT"
        yield _flag(name, kind, "Sampling", option.help, metavar)


def _workload_flags() -> Iterable[inspect.Parameter]:
    for field in msgspec.structs.fields(Workload):
        kind: Any = field.type
        annotation = Annotated[kind, typer.Option(help=WORKLOAD_HELP[field.name])]
        yield inspect.Parameter(
            field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation
        )
