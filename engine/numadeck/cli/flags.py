"""The flags that commands share, declared once."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NewType, cast

import typer

from numadeck.cli.exits import UsageError
from numadeck.cli.terminal import TerminalMonitor, run_interruptibly
from numadeck.errors import SettingsError
from numadeck.monitor import Monitor
from numadeck.settings import Settings
from numadeck.settings.parser import parse_settings
from numadeck.settings.sampling import Sampling, SamplingKeywords, parse_sampling

# Only the settings that the user gave, validated.
GivenSettings = NewType("GivenSettings", dict[str, object])
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

_FORMATS = "auto, fp32, fp16, bf16, q8_0, q4_0 or q8align"
# By help panel and setting: the value's placeholder, and what it means.
_SETTINGS = {
    "Model": {
        "profile": ("NAME", "Start from these saved settings, by name or path."),
        "task": ("TASK", "auto, generate, embed, classify or reward."),
        "pooling": ("KIND", "For embed: auto, last or mean."),
        "draft": ("SOURCE", "Draft tokens with lookup, a smaller model or draft heads."),
    },
    "Device": {
        "device": ("DEVICE", "auto, cpu, cuda, cuda:N, npu, npu:N or mps."),
        "backend": ("NAME", "auto, native or torch."),
        "dtype": ("TYPE", "What torch computes in: auto, fp32, fp16 or bf16."),
        "isa": ("NAME", "The native instruction set; `numadeck devices` lists them."),
        "compile": ("MODE", "For torch: off, on, force or script."),
        "layout": ("PAIRS", "For torch: weight layout, as pad_gemm=on,transpose_head=off."),
        "memory_fraction": ("SHARE", "The most of an accelerator's memory to use, as 0.8."),
    },
    "Formats": {
        "quant": ("FORMAT", f"Weights: {_FORMATS}."),
        "head_quant": ("FORMAT", "The embedding and the head, when they should differ."),
        "weight_budget": ("SIZE", "Mix q4_0 and q8_0 to fill this much memory, as 4.5GiB."),
        "kv": ("FORMAT", "KV cache: auto, fp32, fp16 or q8_0."),
        "context": ("TOKENS", "Room for the prompt and the reply."),
        "batch": ("TOKENS", "The most prompt tokens in one step."),
        "parallel": ("COUNT", "The most replies in one step."),
        "cache_tokens": ("TOKENS", "The KV cache that all replies share."),
    },
    "Placement": {
        "threads": ("COUNT", "Threads over all nodes."),
        "nodes": ("IDS", "NUMA nodes, as 0,1. A repeated id makes shards on one node."),
        "cpus": ("LISTS", "A CPU list for each node, as '0-3,8;4-7'."),
        "placement": ("METHOD", "Large matrices: split, mirror or first."),
        "role_placement": ("PAIRS", "Methods by role, as head=mirror,down=split."),
    },
}
_SAMPLING: dict[str, tuple[Any, str]] = {
    "max_tokens": (int, "The longest reply. By default it may fill the context."),
    "temperature": (
        float,
        f"0 is greedy. By default the model's own, or {Sampling().temperature}.",
    ),
    "top_k": (int, "Keep this many of the likeliest tokens."),
    "top_p": (float, "Keep the likeliest tokens that reach this probability."),
    "min_p": (float, "Keep tokens with this share of the best one's probability."),
    "repetition_penalty": (float, "Above 1, discourages tokens that were already seen."),
    "seed": (int, "Makes sampling repeatable."),
    "stop": (list[str], "End the reply at this text. May be repeated."),
    "logprobs": (int, "With --json: log-probabilities, with this many alternatives."),
}


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Fills in a command's parameters by their types.

    `Settings` and `GivenSettings` become the settings flags, joined by the command's own `model`
    parameter if it has one. `SamplingKeywords` becomes the sampling flags. A `Monitor` shows
    progress and is cancelled by Ctrl-C.
    """
    own = list(inspect.signature(function).parameters.values())
    filled = {
        each.annotation: each.name
        for each in own
        if each.annotation in (Settings, GivenSettings, SamplingKeywords, Monitor)
    }
    setting_flags = list(_setting_flags()) if filled.keys() & {Settings, GivenSettings} else []
    sampling_flags = list(_sampling_flags()) if SamplingKeywords in filled else []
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
        try:
            settings = parse_settings(given)
            parse_sampling(sampling)  # The model's own defaults join them once it has loaded.
        except SettingsError as error:
            raise UsageError(error.cause, error.remedy) from None
        parsed = {Settings: settings, GivenSettings: given, SamplingKeywords: sampling}
        values |= {name: parsed[kind] for kind, name in filled.items() if kind in parsed}
        if Monitor in filled:
            run_interruptibly(lambda monitor: function(**values, **{filled[Monitor]: monitor}))
        else:
            function(**values)

    kept = [
        # Keywords may come in any order, which lets a profile's model stand in for the argument.
        each.replace(
            kind=each.KEYWORD_ONLY,
            default=None if each.name == "model" and needs_model else each.default,
        )
        for each in own
        if each.name not in filled.values()
    ]
    parameters = [*kept, *sampling_flags, *setting_flags]
    invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    invoke.__annotations__ = {each.name: each.annotation for each in parameters}
    return invoke


def model_argument() -> Any:
    return typer.Argument(metavar="MODEL", help="A hub id, a folder, or a file in one.")


def _take_given(values: dict[str, Any], flags: list[inspect.Parameter]) -> dict[str, object]:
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
    for panel, flags in _SETTINGS.items():
        for name, (metavar, help) in flags.items():
            yield _flag(name, str, panel, help, metavar)
    yield _flag("calibrate", bool, "Formats", "Fit q4_0's scales to a sample text.", None)
    yield _flag("overcommit", bool, "Placement", "Load even when the plan does not fit.", None)


def _sampling_flags() -> Iterable[inspect.Parameter]:
    for name, (kind, help) in _SAMPLING.items():
        yield _flag(name, kind, "Sampling", help, "TEXT" if name == "stop" else "NUMBER")
