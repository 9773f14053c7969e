"""A checkpoint's jinja chat template."""

import contextlib
import json
import select
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

from numadeck import limits
from numadeck.errors import PromptError
from numadeck.libraries import require_working
from numadeck.monitor import Monitor
from numadeck.text.messages import Message
from numadeck.text.model_text import ChatFormat
from numadeck.text.tokenizer import Tokenizer, check_text


class TemplateChat(ChatFormat):
    def __init__(self, source: str, tokenizer: Tokenizer, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self.named_tokens = named_tokens
        self._lock = threading.Lock()
        self._renderer = _Renderer()  # Started now, so that it is ready when the weights are.

    def encode(self, messages: Sequence[Message], reply: bool, monitor: Monitor) -> list[int]:
        # The template writes BOS where the model wants one.
        return self._tokenizer.encode(self.render(messages, reply, monitor), add_special=False)

    def render(
        self,
        messages: Sequence[Message],
        reply: bool,
        monitor: Monitor,
        more: Mapping[str, object] | None = None,
    ) -> str:
        check_text("".join(message["content"] for message in messages))
        variables = {
            **self.named_tokens,
            "messages": [dict(message) for message in messages],
            "add_generation_prompt": reply,
            "tools": None,
            "documents": None,
            **(more or {}),
        }
        text = self._fill(variables, monitor)
        # Some multimodal models' templates read only lists of parts, and pass over plain text.
        # A tool's result may be written as JSON, or not at all.
        latest = messages[-1]["content"].strip()
        if messages[-1]["role"] != "tool" and latest not in text:
            variables["messages"] = [
                {**each, "content": [{"type": "text", "text": each["content"]}]}
                for each in messages
            ]
            with contextlib.suppress(PromptError):
                other = self._fill(variables, monitor)
                text = other if latest in other and "'type': 'text'" not in other else text
        return text

    def _fill(self, variables: Mapping[str, object], monitor: Monitor) -> str:
        request = json.dumps({"source": self.source, "variables": variables}, default=str)
        with self._lock:
            if not self._renderer.running:
                self._renderer = _Renderer()
            answer = self._renderer.ask(request, monitor)
        if "refusal" in answer:
            raise PromptError(
                f"The model's chat template refuses this conversation: {answer['refusal']}"
            )
        if "failure" in answer:
            require_working("jinja2", _render_sample)
            raise _template_error(answer["failure"])
        return answer["text"]


class UnreadableTemplate(ChatFormat):
    """Keeps a template's fault until someone chats: raw prompts do not need it."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def encode(self, messages: Sequence[Message], reply: bool, monitor: Monitor) -> list[int]:
        raise _template_error(self._reason)


def _template_error(reason: str) -> PromptError:
    return PromptError(
        f"The model's chat template does not work: {reason.rstrip('.')}.",
        "Send a raw prompt, or put a working chat_template.jinja beside the weights.",
    )


def _render_sample() -> None:
    request = {"source": "{% for each in all %}{{ each }}{% endfor %}", "variables": {"all": "ab"}}
    answer = _Renderer().ask(json.dumps(request), Monitor())
    if answer != {"text": "ab"}:
        raise ValueError(answer.get("failure", "it renders a sample wrongly"))


class _Renderer:
    """The process that renders. It ends with this object, or when its input closes."""

    def __init__(self) -> None:
        script = Path(__file__).with_name("template_process.py")
        bounds = (limits.TEMPLATE_SECONDS, limits.TEMPLATE_MEMORY_BYTES, limits.TEXT_CHARACTERS)
        self._process = subprocess.Popen(
            [sys.executable, "-P", script, *map(str, bounds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the engine to handle.
        )
        self._stop = weakref.finalize(self, _end, self._process)

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: str, monitor: Monitor) -> dict[str, str]:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None
        assert answers is not None
        try:
            with contextlib.suppress(BrokenPipeError):  # Shows below, as a missing answer.
                requests.write(request.encode() + b"\n")
                requests.flush()
            waiting = select.poll()
            waiting.register(answers, select.POLLIN)
            while not waiting.poll(50):
                monitor.check()
            line = answers.readline()
        except BaseException:
            self._stop()  # Its late answer would be taken for the next one.
            raise
        if line.endswith(b"\n"):
            answer: dict[str, str] = json.loads(line)
            return answer
        status = self._process.wait()
        if status == -signal.SIGPROF:
            return {"failure": f"it runs longer than the limit of {limits.TEMPLATE_SECONDS} s"}
        return {"failure": f"the process that renders it ended with status {status}"}


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
