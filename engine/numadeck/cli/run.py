"""`numadeck run`."""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from numadeck.cli import chat_flags
from numadeck.cli.exits import UsageError
from numadeck.cli.flags import AsJson, model_argument
from numadeck.cli.output import print_json, print_table
from numadeck.errors import PromptError
from numadeck.monitor import Monitor
from numadeck.protocol.results import ReplyStats, joined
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
    tools: chat_flags.Tools = None,
    tool_choice: chat_flags.ToolChoice = None,
    json_schema: chat_flags.JsonSchema = None,
    regex: chat_flags.Regex = None,
    grammar: chat_flags.Grammar = None,
    reasoning_effort: chat_flags.Effort = None,
    chat_template_kwargs: chat_flags.TemplateValues = None,
    reply_start: chat_flags.ReplyStart = None,
    suffix: chat_flags.Suffix = "",
    dimensions: Annotated[
        int | None, typer.Option(min=1, help="For an embedding: keep so many of its first values.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Generate a reply, or embed, classify or score the prompt, by the model's task."""
    from numadeck.runtime.starting import load_runner
    from numadeck.tuning.recording import Recorder

    of_chat = {"--system": system, "--tools": tools, "--reply-start": reply_start}
    of_chat |= {
        "--reasoning-effort": reasoning_effort,
        "--chat-template-kwargs": chat_template_kwargs,
    }
    if raw and (flag := next((name for name, given in of_chat.items() if given is not None), None)):
        raise UsageError(f"{flag} belongs to a chat, which --raw turns off.", "Leave one out.")
    if suffix and not raw:
        raise UsageError("--suffix needs --raw.", "Add that, or leave it out.")
    options = chat_flags.read_chat_flags(
        tools,
        (json_schema, regex, grammar),
        chat_template_kwargs,
        tool_choice=tool_choice,
        reasoning_effort=reasoning_effort,
        continue_final_message=reply_start is not None,
    )
    text = _read_input() if prompt == "-" else prompt
    runner = load_runner(settings, monitor)
    task = runner.preview.summary.task
    if document:
        report = _rerank(runner, text, document, monitor, not as_json)
    elif task == "generate":
        sampling = parse_sampling(keywords, runner.facts.sampling)
        messages = [] if system is None else [{"role": "system", "content": system}]
        messages.append({"role": "user", "content": text})
        messages += [] if reply_start is None else [{"role": "assistant", "content": reply_start}]
        opening = (
            runner.open_text(text, options.shape, suffix)
            if raw
            else runner.open_chat(messages, monitor, options)
        )
        meter = ReplyMeter()
        reply = Recorder(monitor).reply(
            runner, runner.reply(opening, sampling, monitor, meter), meter
        )
        report = _collect(reply) if as_json else _stream(reply)
    else:
        if keywords or system is not None or options.divides_reply:
            monitor.warn(f"Sampling flags and --system have no effect on the task {task}.")
        embed = partial(_embed, dimensions=dimensions)
        answers: dict[str, Callable[..., Report]] = {
            "embed": embed,
            "classify": _classify,
            "reward": _reward,
        }
        report = answers[task](runner, text, monitor, not as_json)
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
    whole = joined(list(reply))
    assert whole.stats is not None
    extra = {
        name: own
        for name in ("logprobs", "reasoning", "tool_calls")
        if (own := getattr(whole, name))
    }
    return {"text": whole.text, **msgspec.structs.asdict(whole.stats), **extra}


def _stream(reply: "Reply") -> Report:
    """Reasoning goes to the standard error, and each tool call takes a line of JSON."""
    is_line_open = is_reasoning = False
    for piece in reply:
        is_over = (
            is_reasoning
            and not piece.reasoning
            and bool(piece.text or piece.tool_calls or piece.stats)
        )
        print(piece.reasoning, end="\n" * is_over, file=sys.stderr, flush=True)
        is_reasoning = bool(piece.reasoning) or (is_reasoning and not is_over)
        print(piece.text, end="", flush=True)
        is_line_open = is_line_open or bool(piece.text)
        for call in piece.tool_calls:
            print("\n" * is_line_open + msgspec.json.encode(call).decode(), end="", flush=True)
            is_line_open = True
        if piece.stats:
            print(flush=True)
            print("\n" * is_reasoning + _describe(piece.stats), file=sys.stderr)
    return {}


def _describe(stats: ReplyStats) -> str:
    parts = [f"{stats.prompt_tokens} prompt tokens", f"{stats.generated_tokens} generated"]
    for index, rate in enumerate((stats.prefill_tps, stats.decode_tps)):
        parts[index] += f" at {rate:,.1f} tok/s" if rate else ""
    if stats.drafted_tokens:
        parts.append(f"{stats.accepted_tokens} of {stats.drafted_tokens} drafts kept")
    ending = "stopped" if stats.finish_reason == "stop" else "reached the length limit"
    return f"[{', '.join(parts)}; {ending}]"


def _embed(
    runner: "Runner", text: str, monitor: Monitor, shows: bool, dimensions: int | None
) -> Report:
    from numadeck.runtime.tasks import embed

    [vector] = embed(runner, [text], monitor, dimensions)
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
