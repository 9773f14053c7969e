"""The torch backend: any program on any torch device."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from numadeck.arrays import Floats
from numadeck.backends.backend import LoadRequest
from numadeck.backends.batch import Batch, SpanError
from numadeck.backends.local import LocalBackend
from numadeck.backends.solo import SoloSequence
from numadeck.backends.torch import graphs
from numadeck.backends.torch.compiler import Inductor, Script, compile_banned, obstacles
from numadeck.backends.torch.fast_paths import first_line
from numadeck.backends.torch.kernel_check import drop_faulty_head, drop_faulty_kernels
from numadeck.backends.torch.memory import freeing_on_failure, give_back
from numadeck.backends.torch.network import Network
from numadeck.backends.torch.replays import Replays
from numadeck.backends.torch.transfers import Marker, current, to_host
from numadeck.backends.torch.walk import Mailboxes, TorchWalk, fill_results
from numadeck.errors import CancelledError, EngineError, NumadeckError
from numadeck.hardware.compiling import requested_compile
from numadeck.hardware.device_memory import set_memory_fraction
from numadeck.hardware.target import LACKS, target
from numadeck.monitor import Monitor
from numadeck.settings import CompileMode

_WARM_UP_STEPS = (7, 3, 1)  # Rows: many, few enough for the int8 matmul, and one.


class TorchBackend(LocalBackend):
    def __init__(self, request: LoadRequest, monitor: Monitor) -> None:
        super().__init__(request)
        self._kind = target(self.plan.device).kind
        self._device = torch.device(self.plan.device)
        self._model: Network | None = None
        self._compiler: Inductor | Script | None = None
        self._graphs: graphs.DecodeGraphs | None = None
        self._replays: Replays | None = None
        self._warn = monitor.warn  # For steps that have no monitor of their own.
        self._undo = ExitStack()
        try:
            with current(self._device):
                self._load(request, monitor)
        except BaseException as error:
            if isinstance(error, NumadeckError):
                error.__traceback__ = None  # Its frames hold what was loaded so far.
            self.close()
            raise

    @property
    def model(self) -> Network:
        if self._model is None:
            raise EngineError("The model has been unloaded.", "Load it again.")
        return self._model

    @property
    def fast_paths(self) -> tuple[str, ...]:
        """The fused operations that passed their check and are in use."""
        return self.model.fast_paths + ("CUDA graphs",) * bool(self._graphs or self._replays)

    @contextmanager
    def adopt_thread(self) -> Iterator[None]:
        """torch keeps the thread count and the current device for each thread."""
        with ExitStack() as undo:
            if self._kind == "cpu":
                undo.enter_context(_thread_count(len(self.plan.shards[0].cpus)))
            undo.enter_context(current(self._device))
            yield

    @torch.inference_mode()
    def copy_page(self, pool: int, source: int, target: int) -> None:
        pages = range(self.plan.cache.pools[pool].pages)
        if source not in pages or target not in pages:
            raise ValueError(f"cannot copy page {source} to {target} in a pool of {len(pages)}")
        for plane in self.model.planes(pool):
            by_page = torch.unflatten(plane, 2, (len(pages), -1))
            by_page[:, :, target] = by_page[:, :, source]

    @torch.inference_mode()
    def multiply(self, weight: str, inputs: Floats) -> Floats:
        doing = f"multiplying by {weight}"
        with freeing_on_failure(self._device, doing, "Give fewer inputs."), current(self._device):
            return to_host(self.model.multiply(weight, torch.tensor(inputs)))[0]

    def close(self) -> None:
        self._drop_compiler()
        self._model = self._replays = None
        self._undo.close()
        give_back(self._device)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around a whole step."""
        remedy = "Choose a smaller batch or context, or free memory on the device."
        replays = self._replays
        recorded = replays.seconds if replays else 0.0
        with ExitStack() as undo:
            undo.enter_context(torch.inference_mode())
            undo.enter_context(freeing_on_failure(self._device, "running the model", remedy))
            if compiler := self._compiler:
                undo.enter_context(self._timing_compiles(compiler))
                undo.enter_context(compiler.running())
            try:
                yield
            except CancelledError:
                Marker(self._device).place().wait()  # Copies to the host may be under way.
                raise
            finally:
                self.compile_seconds += replays.seconds - recorded if replays else 0.0

    def walk(self, batch: Batch, monitor: Monitor | None, mailboxes: Mailboxes) -> TorchWalk:
        return TorchWalk(self.model, batch, _checker(batch, monitor), self._replays, mailboxes)

    def recover(self, error: Exception, monitor: Monitor | None) -> bool:
        """Gives up the likeliest cause of a failed step. False if nothing is left to give up."""
        warn, why = monitor.warn if monitor else self._warn, first_line(error)
        if isinstance(error, NumadeckError | SpanError):
            return False
        if self._compiler:
            self._fall_back(error, warn)
        elif self._replays:
            warn(f"CUDA graphs failed on {self._device} ({why}); launching kernels one by one.")
            self._replays = None
        elif self.model.kernels:
            warn(f"A Triton kernel failed on {self._device} ({why}); using the slower plain ones.")
            self.model.drop(self.model.kernels)
        else:
            return False
        return True

    def _run(self, batch: Batch, monitor: Monitor | None) -> None:
        try:
            with self.stepping():
                self._step(batch, monitor)
        except Exception as error:
            if not self.recover(error, monitor):
                raise
            self._run(batch, monitor)

    def _step(self, batch: Batch, monitor: Monitor | None) -> None:
        is_timed = batch.observation and batch.observation.is_timed
        if self._graphs and len(batch.inputs) == len(batch.spans) and not is_timed:
            _checker(batch, monitor)()
            hidden = self._graphs.run(self._graphs.prepare(batch))[: len(batch.spans)]
            rows = torch.tensor(batch.logit_rows, dtype=torch.int64, device=self._device)
            fill_results(self.model, batch, hidden, rows)
            return
        walk = self.walk(batch, monitor, {})
        walk.run_leg(0)
        walk.finish()

    @torch.inference_mode()
    def _load(self, request: LoadRequest, monitor: Monitor) -> None:
        mode = requested_compile(request.settings.compile)
        if mode == "off":
            self._undo.enter_context(compile_banned())
        self._claim_device(request.settings.memory_fraction, monitor)
        remedy = "Choose a smaller quant or model, or free memory on the device."
        with freeing_on_failure(self._device, "loading the weights", remedy):
            self._model = Network(request, monitor)
        remedy = "Choose a shorter context, fewer cache tokens or the q8_0 KV cache."
        with freeing_on_failure(self._device, "making the KV cache", remedy):
            self.model.allocate_pools()
        give_back(self._device)  # What the chunks passed through.
        if self.model.has_kernels:
            self._check_kernels(monitor)
        elif mode and mode != "off":
            self._compile(mode, monitor)

    def _check_kernels(self, monitor: Monitor) -> None:
        started, model = time.perf_counter(), self.model
        with freeing_on_failure(self._device, "checking the kernels", "Free memory on the device."):
            drop_faulty_kernels(model, self.plan, model.loaded, monitor)
            drop_faulty_head(model, monitor)
        if graphs.graphs_available(self._device) and model.reads_spans_on_device:
            self._replays = Replays(model)
        self.shortlists = bool(model.kernels)
        self.compile_seconds = time.perf_counter() - started

    def _claim_device(self, memory_fraction: float | None, monitor: Monitor) -> None:
        if self._kind == "cpu":
            self._undo.enter_context(_thread_count(len(self.plan.shards[0].cpus)))
        if self._kind == "cuda":
            # cuDNN's attention plans anew for every length, and each token brings a new one.
            cuda = torch.backends.cuda
            self._undo.callback(cuda.enable_cudnn_sdp, cuda.cudnn_sdp_enabled())  # type: ignore[no-untyped-call]
            cuda.enable_cudnn_sdp(False)
        if memory_fraction is None:
            return
        if why := LACKS[self._kind].get("memory_cap"):
            monitor.warn(f"The memory cap has no effect: {why}.")
        else:
            set_memory_fraction(memory_fraction, self._device)
            self._undo.callback(set_memory_fraction, 1.0, self._device)

    def _compile(self, mode: CompileMode, monitor: Monitor) -> None:
        if missing := obstacles(mode, self._kind):
            monitor.warn(f"Running uncompiled, as compiling needs more. {'; '.join(missing)}.")
            return
        started, model = time.perf_counter(), self.model
        self.compile_mode = mode
        try:
            if mode == "script":
                self._compiler = Script(model.stages)
            else:
                self._compiler = Inductor(model.stages + model.gathers, self._kind)
                is_replayable = model.is_replayable and not self.program.legs
                if graphs.graphs_available(self._device) and is_replayable:
                    self._graphs = graphs.DecodeGraphs(model, self.plan)
            with self._compiler.warming_up():
                if not self.program.legs:  # A part cannot step alone; it compiles when it runs.
                    self._warm_up(monitor)
        except NumadeckError:
            raise
        except Exception as error:
            self._fall_back(error, monitor.warn)
        self.compile_seconds = time.perf_counter() - started

    def _warm_up(self, monitor: Monitor) -> None:
        """Compile now, so that the first reply is as fast as the rest."""
        sequence = SoloSequence(self)
        for done, wanted in enumerate(_WARM_UP_STEPS):
            monitor.progress("Compiling", done, len(_WARM_UP_STEPS), "steps")
            count = min(wanted, self.plan.batch, self.plan.cache.context - sequence.length)
            if count:
                states = np.ones((count, self.program.width(self.program.inputs)), np.float32)
                inputs = [0] * count if self.program.vocabulary else states
                sequence.forward(inputs, logits_at=(), monitor=monitor, tokens=[0] * count)
            if not self.program.is_causal:
                sequence.rollback(0)
        monitor.progress("Compiling", len(_WARM_UP_STEPS), len(_WARM_UP_STEPS), "steps")

    @contextmanager
    def _timing_compiles(self, compiler: Inductor | Script) -> Iterator[None]:
        """Books a step that compiles or records anything as compile time."""

        def count() -> int:
            return compiler.graph_count() + (self._graphs.recordings if self._graphs else 0)

        started, known = time.perf_counter(), count()
        try:
            yield
        finally:
            if count() != known:
                self.compile_seconds += time.perf_counter() - started

    def _fall_back(self, error: Exception, warn: Callable[[str], None]) -> None:
        warn(f"Compiling failed, so the model runs uncompiled: {first_line(error)}")
        self._drop_compiler()
        self.compile_mode = "off"

    def _drop_compiler(self) -> None:
        for stage in self._model.stages + self._model.gathers if self._model else ():
            stage.compiled = None
        if self._compiler:
            self._compiler.close()
        self._compiler = self._graphs = None


@contextmanager
def _thread_count(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        # Setting it also decides what new threads start with, which `close` may have put back.
        if before != count:
            torch.set_num_threads(before)


def _checker(batch: Batch, monitor: Monitor | None) -> Callable[[], None]:
    def check() -> None:
        if batch.stop.is_set:
            raise CancelledError
        if monitor:
            monitor.check()

    return check
