"""A loaded model, as the engine and the command line use it."""

import threading
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from numadeck.backends.backend import Backend
from numadeck.backends.solo import SoloSequence, unknown_tokens
from numadeck.errors import EngineError, NumadeckError, PromptError, SettingsError
from numadeck.loading.embedding import Embedder, choose_recipe
from numadeck.loading.heap import release_free_memory
from numadeck.loading.inspection import Inspection
from numadeck.monitor import Monitor
from numadeck.planning.placement import Placement
from numadeck.protocol.hosts import HostSample
from numadeck.protocol.preview import LoadFacts, Preview
from numadeck.protocol.results import Piece
from numadeck.protocol.server_report import CacheUse
from numadeck.runtime.batcher import Batcher
from numadeck.runtime.collecting import collect
from numadeck.runtime.decoding import Constraint, Decoding
from numadeck.runtime.drafter import Drafter
from numadeck.runtime.meter import Meter
from numadeck.runtime.opening import Opener, Opening
from numadeck.runtime.requests import Item, Request
from numadeck.runtime.scheduler import shared_scheduler
from numadeck.runtime.streaming import ReplyText
from numadeck.settings import Task
from numadeck.settings.chat import ChatOptions, Shape
from numadeck.settings.sampling import Sampling
from numadeck.text.messages import Message
from numadeck.text.model_text import ModelText
from numadeck.text.replies.parser import ReplyParser

Reply = Generator[Piece, None, None]
Prompt = str | Sequence[int]


class Runner:
    """Any thread may call any method; their requests share steps."""

    def __init__(
        self,
        inspection: Inspection,
        preview: Preview,
        facts: LoadFacts,
        backend: Backend,
        text: ModelText,
        drafter: Drafter | None,
        meter: Meter,
    ) -> None:
        self.inspection = inspection
        self.preview = preview
        self.name = preview.name  # What it is asked for by, unless it is given another.
        self.facts = facts
        self._text = text
        self.meter = meter
        self._drafter = drafter
        self._alone = threading.RLock()
        self._scheduler = shared_scheduler()
        self._batcher: Batcher | None = Batcher(backend, drafter, meter)
        self._scheduler.add(self._batcher)
        # Or the scheduler would keep the weights of a model that nobody closed.
        self._forget = weakref.finalize(
            self, self._scheduler.remove, self._batcher, self._closed(), wait=False
        )

    @property
    def text(self) -> ModelText:
        # Read before the check, or a `close` in between would pass for a missing tokenizer.
        text = self._text
        self._open()
        return text

    @property
    def context(self) -> int:
        return self.preview.review.plan.cache.context

    @property
    def parallel(self) -> int:
        return self.preview.review.plan.cache.parallel

    @property
    def running(self) -> list[Request[Any]]:
        batcher = self._batcher
        return batcher.seating.running.copy() if batcher else []

    @property
    def cache_use(self) -> CacheUse | None:
        if (batcher := self._batcher) is None:
            return None
        seating = batcher.seating
        return CacheUse(*seating.cache.usage(), seating.prompt_tokens, seating.reused_tokens)

    @property
    def failure(self) -> NumadeckError | None:
        """Why it has to be loaded again, if it has lost a host."""
        return batcher.backend.failure if (batcher := self._batcher) else None

    def sample_hosts(self) -> tuple[HostSample, ...]:
        return batcher.backend.sample_hosts() if (batcher := self._batcher) else ()

    @property
    def untouched_share(self) -> float:
        """Of the page pools, at most."""
        pools = self._open().seating.cache.pools
        return max((1 - pool.touched / pool.size for pool in pools), default=0.0)

    @cached_property
    def embedder(self) -> Embedder:
        width = self.preview.summary.hidden_size
        recipe, _ = choose_recipe(
            self.inspection.checkpoint.embedding, self.preview.settings, width
        )
        return Embedder(recipe, width, self.text, cuts=not self.inspection.mapped.program.is_causal)

    @cached_property
    def opener(self) -> Opener:
        self.require_task("generate")
        return Opener(self.text, self.context, bool(self.preview.review.plan.cache.slots))

    def generate(
        self, prompt: Prompt, sampling: Sampling, monitor: Monitor, meter: Meter | None = None
    ) -> Reply:
        """The continuation of raw text or token ids."""
        return self.reply(self.open_text(prompt), sampling, monitor, meter)

    def open_chat(
        self, messages: Sequence[Message], monitor: Monitor, options: ChatOptions | None = None
    ) -> Opening:
        """A bad prompt fails here, before any piece of a reply."""
        self.require_task("generate")
        return self.opener.chat(messages, options or ChatOptions(), monitor)

    def open_text(self, prompt: Prompt, shape: Shape | None = None, suffix: str = "") -> Opening:
        self.require_task("generate")
        tokens = self.encode(prompt)
        return self.opener.text(tokens, shape, suffix)

    def reply(
        self, opening: Opening, sampling: Sampling, monitor: Monitor, meter: Meter | None = None
    ) -> Reply:
        """`meter` counts this reply's work alone."""
        return _without_indices(self.replies([(opening, sampling)], monitor, meter))

    def replies(
        self,
        asked: Sequence[tuple[Opening, Sampling]],
        monitor: Monitor,
        meter: Meter | None = None,
    ) -> Generator[tuple[int, Piece], None, None]:
        """They run together, and are divided into their parts on the caller's thread."""
        size = self.text.require_tokenizer().size
        if any(token >= size for _, sampling in asked for token, _ in sampling.logit_bias):
            cause = f"logit_bias names a token beyond the vocabulary of {size:,}."
            raise SettingsError(cause, "Use this model's own ids.", setting="logit_bias")

        def decodings() -> Iterator[Decoding]:
            for opening, sampling in asked:
                decoding = self.decoding(
                    opening, sampling, opening.constrain and opening.constrain()
                )
                decoding.meter = Meter(meter)
                yield decoding

        parsers = [opening.chat.parser() if opening.chat else None for opening, _ in asked]
        return _divided(self.run(decodings(), monitor), parsers)

    def decoding(
        self,
        opening: Opening,
        sampling: Sampling,
        constraint: Constraint | None = None,
        *,
        endless: bool = False,
    ) -> Decoding:
        """A request for one reply, to give to `run`. An endless one is for timing."""
        text, chat = self.text, opening.chat
        tokenizer = text.require_tokenizer()
        own_stops = text.chat_format.stop_strings if chat and text.chat_format else ()
        hidden = tokenizer.hidden_ids
        if chat and (declaration := chat.declaration):
            hidden = frozenset(
                at for at in hidden if not declaration.mentions(tokenizer.spelling(at))
            )
        pieces = ReplyText(
            tokenizer,
            after=() if chat and not chat.lead else opening.tokens,
            hidden=hidden,
            stop_tokens=text.stop_ids,
            stop_strings=() if endless else (*sampling.stop, *own_stops, *text.stop_strings),
            alternatives=sampling.logprobs,
        )
        decoding = Decoding(
            opening.tokens,
            sampling,
            pieces,
            context=self.context,
            vocabulary=tokenizer.size,
            stop_tokens=text.stop_ids,
            suppressed={*text.suppressed_ids, *text.stop_ids} if endless else text.suppressed_ids,
            constraint=constraint,
        )
        decoding.branch_at = opening.branch_at
        return decoding

    def run(
        self, requests: Iterable[Request[Item]], monitor: Monitor
    ) -> Generator[tuple[int, Item], None, None]:
        """What the requests deliver as they run together, each with its request's index."""
        return collect(self._scheduler, self._open, requests, monitor)

    def encode(self, prompt: Prompt) -> list[int]:
        """The ids of an input that the model is about to read."""
        if isinstance(prompt, str):
            self.text.require_tokenizer().check_room(prompt, self.context)
        tokens = self.tokenize(prompt)
        vocabulary = self.preview.summary.vocabulary
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise unknown_tokens(vocabulary)
        return tokens

    def tokenize(self, prompt: Prompt) -> list[int]:
        text = self.text
        if isinstance(prompt, str):
            return text.require_tokenizer().encode(prompt)
        try:
            return [token.__index__() for token in prompt]
        except (TypeError, AttributeError):
            cause = "The input is neither text nor a flat list of token ids."
            raise PromptError(cause, "Give one of those.") from None

    def require_task(self, *tasks: Task) -> None:
        self._open()
        if (loaded := self.preview.summary.task) not in tasks:
            raise PromptError(
                f"{self.preview.name} is loaded for the task {loaded}, not {tasks[0]}.",
                f"Use {loaded}, or load it with the task {tasks[0]}.",
            )

    @property
    def backend(self) -> Backend:
        """For reading weights, which never change. Running it needs `exclusive`."""
        return self._open().backend

    @contextmanager
    def exclusive(self, monitor: Monitor) -> Iterator[Backend]:
        """The backend and all its pages, for one caller alone. Replies go on afterwards."""
        with self._alone, self._scheduler.held(monitor):
            batcher = self._open()
            self._scheduler.call(batcher.vacate, monitor)
            yield batcher.backend

    def warm_up(self, monitor: Monitor) -> None:
        """Scratch and KV pages are only placed, and paid for, once a step touches them."""
        with self.exclusive(monitor) as backend:
            SoloSequence(backend).forward([0], monitor=monitor)

    def prove_placement(self) -> Placement:
        """Ask the kernel where the pages and threads are."""
        with self._alone, self._scheduler.held(Monitor()):
            return self.backend.prove_placement()

    def replan(self, preview: Preview) -> bool:
        """Follow other threads, batch or KV cache with the same weights, if the backend can."""
        with self.exclusive(Monitor()) as backend:
            if self._drafter or not backend.replan(preview.review.plan):
                return False
            self._scheduler.call(self._open().vacate, Monitor())
            self.preview = preview
            vars(self).pop("opener", None)
        return True

    def close(self) -> None:
        """Free the model, ending running and waiting replies. Closing twice is harmless."""
        with self._alone:
            if (batcher := self._batcher) is None:
                return
            drafter = self._drafter
            self._batcher, self._drafter, self._text = None, None, ModelText()
            vars(self).pop("embedder", None)
            vars(self).pop("opener", None)
            self._forget.detach()
            self._scheduler.remove(batcher, self._closed())
            if drafter:
                drafter.close()
            batcher.backend.close()
        release_free_memory()

    def _open(self) -> Batcher:
        if (batcher := self._batcher) is None:
            raise self._closed()
        self._scheduler.check_process()
        return batcher

    def _closed(self) -> EngineError:
        return EngineError(f"{self.preview.name} has been closed.", "Load it again.")


def _divided(
    deliveries: Generator[tuple[int, Piece], None, None], parsers: Sequence[ReplyParser | None]
) -> Generator[tuple[int, Piece], None, None]:
    with closing(deliveries):
        for at, piece in deliveries:
            if parser := parsers[at]:
                text, reasoning, calls = parser.feed(piece.text, is_last=piece.stats is not None)
                piece = replace(piece, text=text, reasoning=reasoning, tool_calls=calls)
            yield at, piece


def _without_indices(deliveries: Generator[tuple[int, Piece], None, None]) -> Reply:
    with closing(deliveries):
        for _, piece in deliveries:
            yield piece
