"""`numadeck run`."""

import sys
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from numadeck.cli.exits import UsageError
from numadeck.cli.flags import AsJson, model_argument
from numadeck.cli.output import print_json, print_table
from numadeck.errors import PromptError
from numadeck.monitor import Monitor
from numadeck.protocol.results import ReplyStats
from numadeck.runtime.meter import ReplyMeter
from numadeck.settings import Settings
from numadeck.settings.sampling import SamplingKeywords, parse_sampling

if TYPE_CHECKING:
    from numadeck.runtime.runner import Reply, Runner

Report = dict[str, object]


def run(
    model: Annotated[str, model_argument()],
    prompt: Annotated[
        str, typer.Option("--prompt", "-p", help="The input; - reads it from stdin.")
    ],
    settings: Settings,
    keywords: SamplingKeywords,
    monitor: Monitor,
    system: Annotated[str | None, typer.Option(help="A system message for the chat.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text; no chat format.")] = False,
    document: Annotated[
        list[str] | None,
        typer.Option(help="For a reranker: a text to score against the prompt. Repeat it."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Generate a reply, or embed, classify or score the prompt, by the model's task."""
    from numadeck.runtime.starting import load_runner
    from numadeck.tuning.recording import Recorder

    if raw and system is not None:
        raise UsageError("--system belongs to a chat, which --raw turns off.", "Leave one out.")
    text = _read_input() if prompt == "-" else prompt
    runner = load_runner(settings, monitor)
    task = runner.preview.summary.task
    if document:
        report = _rerank(runner, text, document, monitor, not as_json)
    elif task == "generate":
        sampling = parse_sampling(keywords, runner.facts.sampling)
        messages = [] if system is None else [{"role": "system", "content": system}]
        meter = ReplyMeter()
        reply = (
            runner.generate(text, sampling, monitor, meter)
            if raw
            else runner.chat(
                [*messages, {"role": "user", "content": text}], sampling, monitor, meter
            )
        )
        reply = Recorder(monitor).reply(runner, reply, meter)
        report = _collect(reply) if as_json else _stream(reply)
    else:
        if keywords or system is not None:
            monitor.warn(f"Sampling flags and --system have no effect on the task {task}.")
        answer = {"embed": _embed, "classify": _classify, "reward": _reward}[task]
        report = answer(runner, text, monitor, not as_json)
    if as_json:
        print_json({**report, "task": task, "load_s": runner.facts.load_s})


def _read_input() -> str:
    from numadeck.limits import TEXT_CHARACTERS

    if sys.stdin is None:
        raise UsageError("Standard input is closed.", "Pipe a text in, or give it with --prompt.")
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline="")  # type: ignore[union-attr]
    try:
        text = sys.stdin.read(TEXT_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise PromptError("Standard input is not UTF-8 text.", "Convert it first.") from None
    if len(text) > TEXT_CHARACTERS:
        cause = f"Standard input is longer than the limit of {TEXT_CHARACTERS:,} characters."
        raise PromptError(cause, "Shorten it.")
    return text


def _collect(reply: "Reply") -> Report:
    pieces = list(reply)
    assert pieces[-1].stats is not None
    report = {"text": "".join(piece.text for piece in pieces)}
    logprobs = [logprob for piece in pieces for logprob in piece.logprobs]
    extra = {"logprobs": logprobs} if logprobs else {}
    return {**report, **msgspec.structs.asdict(pieces[-1].stats), **extra}


def _stream(reply: "Reply") -> Report:
    for piece in reply:
        print(piece.text, end="\n" if piece.stats else "", flush=True)
        if piece.stats:
            print(_describe(piece.stats), file=sys.stderr)
    return {}


def _describe(stats: ReplyStats) -> str:
    parts = [f"{stats.prompt_tokens} prompt tokens", f"{stats.generated_tokens} generated"]
    for index, rate in enumerate((stats.prefill_tps, stats.decode_tps)):
        parts[index] += f" at {rate:,.1f} tok/s" if rate else ""
    if stats.drafted_tokens:
        parts.append(f"{stats.accepted_tokens} of {stats.drafted_tokens} drafts kept")
    ending = "stopped" if stats.finish_reason == "stop" else "reached the length limit"
    return f"[{', '.join(parts)}; {ending}]"


def _embed(runner: "Runner", text: str, monitor: Monitor, shows: bool) -> Report:
    from numadeck.runtime.tasks import embed

    [vector] = embed(runner, [text], monitor)
    if shows:
        print(" ".join(map(str, vector)))
    return {"embedding": vector.tolist()}


def _classify(runner: "Runner", text: str, monitor: Monitor, shows: bool) -> Report:
    from numadeck.runtime.tasks import classify

    scores = classify(runner, text, monitor)
    ranked = sorted(scores, key=lambda score: -score.logit)
    if shows:
        rows = [(each.label, f"{each.probability:.4f}", f"{each.logit:.4f}") for each in ranked]
        print_table("Labels", ("Label", ">Probability", ">Logit"), rows)
    return {"label": ranked[0].label, "scores": scores}


def _rerank(
    runner: "Runner", query: str, documents: list[str], monitor: Monitor, shows: bool
) -> Report:
    from numadeck.runtime.tasks import rerank

    scores = rerank(runner, query, documents, monitor).tolist()
    if shows:
        ranked = sorted(zip(documents, scores, strict=True), key=lambda each: -each[1])
        rows = [(text, f"{score:.4f}") for text, score in ranked]
        print_table("Documents", ("Document", ">Score"), rows)
    return {"relevance": scores}


def _reward(runner: "Runner", text: str, monitor: Monitor, shows: bool) -> Report:
    from numadeck.runtime.tasks import reward

    result = reward(runner, text, monitor)
    if shows:
        rows = zip(map(repr, result.tokens), (f"{each:.4f}" for each in result.scores), strict=True)
        print_table(f"Reward {result.score:.4f}", ("Token", ">Score"), rows)
    return msgspec.structs.asdict(result)
