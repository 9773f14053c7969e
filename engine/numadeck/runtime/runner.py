"""A loaded model, as the engine and the command line use it."""

import threading
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

from numadeck.backends.backend import Backend
from numadeck.backends.solo import SoloSequence, unknown_tokens
from numadeck.errors import EngineError, PromptError
from numadeck.loading.embedding import Embedder, choose_recipe
from numadeck.loading.heap import release_free_memory
from numadeck.loading.inspection import Inspection
from numadeck.monitor import Monitor
from numadeck.planning.placement import Placement
from numadeck.protocol.preview import LoadFacts, Preview
from numadeck.protocol.results import Piece
from numadeck.protocol.server_report import CacheUse
from numadeck.runtime.batcher import Batcher
from numadeck.runtime.collecting import collect
from numadeck.runtime.decoding import Constraint, Decoding, require_room_for_reply
from numadeck.runtime.drafter import Drafter
from numadeck.runtime.meter import Meter
from numadeck.runtime.requests import Item, Request
from numadeck.runtime.scheduler import shared_scheduler
from numadeck.runtime.sequences import common_prefix
from numadeck.runtime.streaming import ReplyText
from numadeck.settings import Task
from numadeck.settings.sampling import Sampling
from numadeck.text.model_text import Message, ModelText

Reply = Generator[Piece, None, None]
Prompt = str | Sequence[int]

_NEXT_TURN = ({"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"})


class Opening(NamedTuple):
    """A prompt that has been checked, and that any number of replies can continue."""

    tokens: list[int]
    is_chat: bool
    branch_at: int = 0  # How many of the tokens the next turn's prompt will begin with.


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

    def chat(
        self,
        messages: Sequence[Message],
        sampling: Sampling,
        monitor: Monitor,
        meter: Meter | None = None,
    ) -> Reply:
        """The reply to a conversation. A bad prompt fails here, before the first piece.

        `meter` counts this reply's work alone.
        """
        return self._reply(self.open_chat(messages, monitor), sampling, monitor, meter)

    def generate(
        self, prompt: Prompt, sampling: Sampling, monitor: Monitor, meter: Meter | None = None
    ) -> Reply:
        """The continuation of raw text or token ids."""
        return self._reply(self.open_text(prompt), sampling, monitor, meter)

    def open_chat(self, messages: Sequence[Message], monitor: Monitor) -> Opening:
        self.require_task("generate")
        tokens = self.text.encode_chat(messages, monitor=monitor, context=self.context)
        require_room_for_reply(tokens, self.context)
        branch_at = 0
        # A template may drop a reply's reasoning, and the marks that open it, from later turns.
        # Recurrent state cannot go back there, so it needs a snapshot.
        if self.preview.review.plan.cache.slots:
            with suppress(PromptError):
                later = self.text.encode_chat([*messages, *_NEXT_TURN], monitor=monitor)
                branch_at = common_prefix(tokens, later, len(tokens))
        return Opening(tokens, is_chat=True, branch_at=branch_at)

    def open_text(self, prompt: Prompt) -> Opening:
        self.require_task("generate")
        tokens = self.encode(prompt)
        self.text.require_tokenizer()
        require_room_for_reply(tokens, self.context)
        return Opening(tokens, is_chat=False)

    def decoding(
        self,
        opening: Opening,
        sampling: Sampling,
        constraint: Constraint | None = None,
        *,
        endless: bool = False,
    ) -> Decoding:
        """A request for one reply, to give to `run`. An endless one is for timing."""
        text = self.text
        tokenizer = text.require_tokenizer()
        own_stops = text.chat_format.stop_strings if opening.is_chat and text.chat_format else ()
        pieces = ReplyText(
            tokenizer,
            after=() if opening.is_chat else opening.tokens,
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
        return True

    def close(self) -> None:
        """Free the model, ending running and waiting replies. Closing twice is harmless."""
        with self._alone:
            if (batcher := self._batcher) is None:
                return
            drafter = self._drafter
            self._batcher, self._drafter, self._text = None, None, ModelText()
            vars(self).pop("embedder", None)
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

    def _reply(
        self, opening: Opening, sampling: Sampling, monitor: Monitor, meter: Meter | None
    ) -> Reply:
        decoding = self.decoding(opening, sampling)
        decoding.meter = Meter(meter)
        return _without_indices(self.run([decoding], monitor))


def _without_indices(deliveries: Generator[tuple[int, Piece], None, None]) -> Reply:
    with closing(deliveries):
        for _, piece in deliveries:
            yield piece
