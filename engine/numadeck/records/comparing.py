"""What tells runs apart, and the command that repeats each."""

import shlex
from collections.abc import Sequence

from numadeck.protocol.bench_report import Workload
from numadeck.protocol.figures import estimate_rate
from numadeck.protocol.quality_report import Estimate
from numadeck.protocol.runs import Run
from numadeck.records.profiles import spell_settings
from numadeck.settings import SETTINGS

_LOADS = {"prefill_tokens": "prefill", "decode_tokens": "decode", "depth_tokens": "depth"}
_TELLING = {
    "model": "{}", "kind": "{}", "quant": "{}", "threads": "threads {}", "nodes": "{}",
    "placement": "{}", "backend": "{}", "draft": "draft {}", "users": "users {}",
    "depth": "depth {}", "kv": "KV {}", "head_quant": "head {}", "batch": "batch {}",
}  # fmt: skip


def rate_of(run: Run, rate: str) -> Estimate | None:
    """A run without samples has no error to show."""
    if not (value := run.metrics.get(rate)):
        return None
    samples = run.samples.get(rate)
    return Estimate(value, estimate_rate(samples).error if samples else 0.0)


def facts_of(run: Run) -> dict[str, str]:
    """Its settings as they resolved, its workload, and where it ran."""
    given = {name: str(value) for name, value in spell_settings(run.settings).items()}
    load = {name: f"{run.metrics[key]:.0f}" for key, name in _LOADS.items() if key in run.metrics}
    where = {"machine": run.machine, "version": run.version}
    return {"model": "", "kind": run.kind} | given | run.setup | load | where | {"model": run.model}


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """By name, each run's value of whatever is not the same in all."""
    facts = [facts_of(run) for run in runs]
    names = dict.fromkeys(name for each in facts for name in each)
    table = {name: [each.get(name, "–") for each in facts] for name in names}
    return {name: values for name, values in table.items() if len(set(values)) > 1}


def labels(runs: Sequence[Run]) -> list[str]:
    """The few words that best tell each run from the others."""
    differing = differences(runs)
    names = [name for name in _TELLING if name in differing][:3] or ["model", "quant"]
    facts = map(facts_of, runs)
    return [
        " · ".join(
            _TELLING[name].format(own[name].rpartition("/")[2]) for name in names if name in own
        )
        for own in facts
    ]


def command_for(run: Run) -> str:
    """For a POSIX shell. A search is repeated as a benchmark of its winner."""
    command, flags = _command(run)
    words = ["numadeck", command, run.settings.model]
    for name, value in (spell_settings(run.settings) | flags).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif name != "model":
            for each in value if isinstance(value, list) else [value]:
                words += [f"--{flag}", _spelt(name, each)]
    return shlex.join(words)


def _spelt(name: str, value: object) -> str:
    if name in SETTINGS and isinstance(value, dict):
        return ",".join(f"{key}={item}" for key, item in value.items())
    return str(value)


def _command(run: Run) -> tuple[str, dict[str, object]]:
    if run.sweep:
        axes = [str(axis) for axis in run.sweep.request.axes]
        return "sweep", _flags(run.sweep.request.workload) | {"vary": axes}
    if run.trace:
        return "trace", {"depth": run.trace.depth, "tokens": run.trace.tokens}
    if run.tune:
        return "bench", _flags(run.tune.workload or Workload())
    if run.kind == "bench":
        flags: dict[str, object] = {
            name: int(run.metrics[key]) for key, name in _LOADS.items() if key in run.metrics
        }
        flags["repeats"] = max(map(len, run.samples.values()), default=1)
        flags |= {"users": run.setup["users"]} if "users" in run.setup else {}
        return "bench", flags | ({} if run.metrics.get("warm_up", 1) else {"warm_up": False})
    if "most_tokens" in run.metrics:
        text = {"text": "YOUR_TEXT_FILE"} if run.metrics["own_text"] else {}
        return "quality", {"tokens": int(run.metrics["most_tokens"]), **text}
    if run.kind == "generate":
        return "run", {"prompt": "The history keeps no prompts: put yours here."}
    return run.kind, {}


def _flags(workload: Workload) -> dict[str, object]:
    usual = Workload()
    names = (n for n in Workload.__struct_fields__ if getattr(workload, n) != getattr(usual, n))
    return {name: getattr(workload, name) for name in names}
