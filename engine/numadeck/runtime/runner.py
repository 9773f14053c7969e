"""A loaded model, as the engine and the command line use it."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from numadeck.backends.backend import Backend
from numadeck.errors import DeviceError, EngineError, PromptError
from numadeck.loading.embedding import Embedder, choose_recipe
from numadeck.loading.heap import release_free_memory
from numadeck.loading.inspection import Inspection
from numadeck.monitor import Monitor
from numadeck.planning.placement import Placement
from numadeck.protocol.preview import LoadFacts, Preview
from numadeck.protocol.results import Piece
from numadeck.runtime.cache import PrefixCache
from numadeck.runtime.decoding import Decoding
from numadeck.runtime.drafter import Drafter
from numadeck.runtime.meter import Meter
from numadeck.runtime.streaming import ReplyText
from numadeck.runtime.turns import Turns
from numadeck.settings import Task
from numadeck.settings.sampling import Sampling
from numadeck.text.model_text import Message, ModelText

Reply = Generator[Piece, None, None]
Prompt = str | Sequence[int]


class Runner:
    """Any thread may call any method; calls take turns."""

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
        self.text = text
        self.meter = meter
        self._cache: PrefixCache | None = PrefixCache(backend)
        self._drafter = drafter
        self._turns = Turns()

    @property
    def context(self) -> int:
        return self.preview.review.plan.cache.context

    @cached_property
    def embedder(self) -> Embedder:
        width = self.preview.summary.hidden_size
        recipe, _ = choose_recipe(
            self.inspection.checkpoint.embedding, self.preview.settings, width
        )
        return Embedder(recipe, width, self.text)

    def chat(self, messages: Sequence[Message], sampling: Sampling, monitor: Monitor) -> Reply:
        """The reply to a conversation. A bad prompt fails here, before the first piece."""
        self.require_task("generate")
        prompt = self.text.encode_chat(messages, monitor=monitor, context=self.context)
        assert self.text.chat_format is not None
        return self._reply(prompt, (), self.text.chat_format.stop_strings, sampling, monitor)

    def generate(self, prompt: Prompt, sampling: Sampling, monitor: Monitor) -> Reply:
        """The continuation of raw text or token ids."""
        self.require_task("generate")
        tokens = self.encode(prompt)
        return self._reply(tokens, tokens, (), sampling, monitor)

    def encode(self, prompt: Prompt) -> list[int]:
        """The ids of an input that the model is about to read."""
        if isinstance(prompt, str):
            self._open_cache()
            self.text.require_tokenizer().check_room(prompt, self.context)
        tokens = self.tokenize(prompt)
        vocabulary = self.preview.summary.vocabulary
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise PromptError(
                f"Token ids must be a flat list of whole numbers from 0 to {vocabulary - 1}.",
                "Use this model's own tokenizer.",
            )
        return tokens

    def tokenize(self, prompt: Prompt) -> list[int]:
        self._open_cache()
        if isinstance(prompt, str):
            return self.text.require_tokenizer().encode(prompt)
        try:
            return [token.__index__() for token in prompt]
        except (TypeError, AttributeError):
            cause = "The input is neither text nor a flat list of token ids."
            raise PromptError(cause, "Give one of those.") from None

    def require_task(self, *tasks: Task) -> None:
        self._open_cache()
        if (loaded := self.preview.summary.task) not in tasks:
            raise PromptError(
                f"{self.preview.name} is loaded for the task {loaded}, not {tasks[0]}.",
                f"Use {loaded}, or load it with the task {tasks[0]}.",
            )

    @property
    def backend(self) -> Backend:
        """For reading weights, which never change. Running it needs `exclusive`."""
        return self._open_cache().backend

    @contextmanager
    def exclusive(self) -> Iterator[PrefixCache]:
        """The backend and its KV cache, for one caller alone."""
        with self._turns.alone():
            yield self._open_cache()

    def prove_placement(self) -> Placement:
        """Ask the kernel where the pages and threads are."""
        if self.preview.review.plan.backend != "native":
            raise DeviceError(
                "Only the native backend places its memory on nodes.",
                "Load the model with the backend native.",
            )
        from numadeck.backends.native.backend import NativeBackend
        from numadeck.backends.native.proof import prove_placement

        with self.exclusive() as cache:
            assert isinstance(cache.backend, NativeBackend)
            return prove_placement(cache.backend, cache.sequence)

    def replan(self, preview: Preview) -> bool:
        """Follow other threads, batch or KV cache with the same weights, if the backend can."""
        if self._drafter or self.preview.review.plan.backend != "native":
            return False
        from numadeck.backends.native.backend import NativeBackend

        with self.exclusive() as cache:
            backend, plan = cache.backend, preview.review.plan
            assert isinstance(backend, NativeBackend)
            if plan.backend != "native" or not backend.replan(plan):
                return False
            self._cache, self.preview = PrefixCache(backend), preview
        return True

    def close(self) -> None:
        """Free the model, even while replies are unfinished. Closing twice is harmless."""
        with self._turns.alone():
            if self._cache is None:
                return
            backend, drafter = self._cache.backend, self._drafter
            self._cache, self._drafter, self.text = None, None, ModelText()
            vars(self).pop("embedder", None)
            if drafter:
                drafter.close()
            backend.close()
        release_free_memory()

    def _open_cache(self) -> PrefixCache:
        if self._cache is None:
            raise EngineError(f"{self.preview.name} has been closed.", "Load it again.")
        return self._cache

    def _reply(
        self,
        prompt: list[int],
        after: Sequence[int],
        stop_strings: Sequence[str],
        sampling: Sampling,
        monitor: Monitor,
    ) -> Reply:
        tokenizer = self.text.require_tokenizer()
        decoding = Decoding(
            prompt,
            sampling,
            context=self.context,
            vocabulary=tokenizer.size,
            stop_tokens=self.text.stop_ids,
            suppressed=self.text.suppressed_ids,
            meter=self.meter,
        )
        text = ReplyText(
            tokenizer,
            after=after,
            stop_tokens=self.text.stop_ids,
            stop_strings=(*sampling.stop, *stop_strings, *self.text.stop_strings),
            alternatives=sampling.logprobs,
        )
        return self._stream(decoding, text, monitor)

    def _stream(self, decoding: Decoding, text: ReplyText, monitor: Monitor) -> Reply:
        try:
            piece = text.piece(decoding, [])
            while piece.stats is None:
                with self._turns.step(decoding) as is_continuing:
                    chosen = decoding.step(
                        self._open_cache(), self._drafter, is_continuing, monitor
                    )
                piece = text.piece(decoding, chosen)
                if piece.stats is None:
                    yield piece
        finally:
            self._turns.leave(decoding)
        yield piece
