"""The torch backend: any program on any torch device."""

import time
import weakref
from contextlib import ExitStack
from typing import cast

import numpy as np
import torch
from torch import Tensor

from numadeck.arrays import Floats
from numadeck.backends.backend import Backend, KvSequence, LoadRequest, Step
from numadeck.backends.torch import graphs
from numadeck.backends.torch.compiler import Inductor, Script, compile_banned, obstacles
from numadeck.backends.torch.fast_paths import first_line
from numadeck.backends.torch.memory import freeing_on_failure, give_back, is_out_of_memory
from numadeck.backends.torch.model import Cache, Model
from numadeck.errors import EngineError, NumadeckError
from numadeck.hardware.compiling import requested_compile
from numadeck.hardware.device_memory import set_memory_fraction
from numadeck.hardware.target import LACKS, target
from numadeck.monitor import Monitor
from numadeck.settings import CompileMode

_WARM_UP_STEPS = (7, 7, 1)  # Tokens: a first batch, a later one, and decoding.


class TorchSequence(KvSequence):
    def __init__(self, cache: Cache) -> None:
        super().__init__()
        self.cache = cache
        self.graph: graphs.DecodeGraph | None = None


class TorchBackend(Backend):
    def __init__(self, request: LoadRequest, monitor: Monitor) -> None:
        super().__init__(request)
        self._kind = target(self.plan.device).kind
        self._device = torch.device(self.plan.device)
        self._model: Model | None = None
        self._compiler: Inductor | Script | None = None
        self._uses_graphs = False
        self._recordings = 0
        self._sequences: weakref.WeakSet[TorchSequence] = weakref.WeakSet()
        self._undo = ExitStack()
        try:
            self._load(request, monitor)
        except BaseException as error:
            if isinstance(error, NumadeckError):
                error.__traceback__ = None  # Its frames hold what was loaded so far.
            self.close()
            raise

    @property
    def model(self) -> Model:
        if self._model is None:
            raise EngineError("The model has been unloaded.", "Load it again.")
        return self._model

    @property
    def fast_paths(self) -> tuple[str, ...]:
        """The fused operations that passed their check and are in use."""
        return self.model.fast_paths + ("CUDA graphs",) * self._uses_graphs

    @torch.inference_mode()
    def new_sequence(self) -> KvSequence:
        remedy = "Choose a shorter context or the q8_0 KV cache."
        with freeing_on_failure(self._device, "making the KV cache", remedy):
            sequence = TorchSequence(self.model.new_cache(self.plan.cache.context))
        self._sequences.add(sequence)
        return sequence

    @torch.inference_mode()
    def multiply(self, weight: str, inputs: Floats) -> Floats:
        with freeing_on_failure(self._device, f"multiplying by {weight}", "Give fewer inputs."):
            return _to_host(self.model.multiply(weight, torch.tensor(inputs)))

    def close(self) -> None:
        self._drop_compiler()
        for sequence in self._sequences:
            sequence.cache = []
        self._model = None
        self._undo.close()
        give_back(self._device)

    @torch.inference_mode()
    def _run(self, sequence: KvSequence, step: Step, monitor: Monitor) -> None:
        remedy = "Choose a smaller batch or context, or free memory on the device."
        with freeing_on_failure(self._device, "running the model", remedy):
            self._fill(step, self._hidden_states(cast(TorchSequence, sequence), step, monitor))

    @torch.inference_mode()
    def _load(self, request: LoadRequest, monitor: Monitor) -> None:
        mode = requested_compile(request.settings.compile)
        if mode == "off":
            self._undo.enter_context(compile_banned())
        self._claim_device(request.settings.memory_fraction, monitor)
        remedy = "Choose a smaller quant or model, or free memory on the device."
        with freeing_on_failure(self._device, "loading the weights", remedy):
            self._model = Model(request, monitor)
        if mode and mode != "off":
            self._compile(mode, monitor)

    def _claim_device(self, memory_fraction: float | None, monitor: Monitor) -> None:
        if self._kind == "cpu":
            self._undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(len(self.plan.shards[0].cpus))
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
        started, stages = time.perf_counter(), self.model.stages
        self.compile_mode = mode
        self._uses_graphs = (
            mode != "script"
            and graphs.graphs_available(self._device)
            and all(stage.is_static for stage in stages)
        )
        try:
            self._compiler = Script(stages) if mode == "script" else Inductor(stages, self._kind)
            with self._compiler.warming_up():
                self._warm_up(monitor)
        except NumadeckError:
            raise
        except Exception as error:
            self._fall_back(error, monitor)
        self.compile_seconds = time.perf_counter() - started

    def _warm_up(self, monitor: Monitor) -> None:
        """Compile now, so that the first reply is as fast as the rest."""
        sequence = self.new_sequence()
        for done, wanted in enumerate(_WARM_UP_STEPS):
            monitor.progress("Compiling", done, len(_WARM_UP_STEPS), "steps")
            count = min(wanted, self.plan.batch, self.plan.cache.context - sequence.length)
            if count:
                states = np.ones((count, self.program.hidden_size), np.float32)
                inputs = [0] * count if self.program.vocabulary else states
                self.forward(sequence, inputs, logits_at=(), monitor=monitor)
        monitor.progress("Compiling", len(_WARM_UP_STEPS), len(_WARM_UP_STEPS), "steps")

    def _hidden_states(self, sequence: TorchSequence, step: Step, monitor: Monitor) -> Tensor:
        model = self.model
        if compiler := self._compiler:
            started, known = time.perf_counter(), compiler.graph_count() + self._recordings
            try:
                with compiler.running():
                    if self._uses_graphs and len(step.inputs) == 1:
                        return self._replay(sequence, step)
                    return model.run(model.prepare(step, sequence.length), sequence.cache, monitor)
            except Exception as error:
                if isinstance(error, NumadeckError) or is_out_of_memory(error):
                    raise
                self._fall_back(error, monitor)
            finally:
                if compiler.graph_count() + self._recordings != known:
                    self.compile_seconds += time.perf_counter() - started
        return model.run(model.prepare(step, sequence.length), sequence.cache, monitor)

    def _replay(self, sequence: TorchSequence, step: Step) -> Tensor:
        length = graphs.graph_length(sequence.length + 1, self.plan.cache.context)
        inputs = self.model.prepare(step, sequence.length, length)
        if sequence.graph is None or sequence.graph.length != length:
            sequence.graph = None  # Frees its memory before the next one is recorded.
            self._recordings += 1
            sequence.graph = graphs.DecodeGraph(self.model, inputs, sequence.cache, length)
        return sequence.graph(inputs)

    def _fill(self, step: Step, hidden: Tensor) -> None:
        if step.hidden is not None:
            step.hidden[:] = _to_host(hidden)
        if self.program.head and self.model.head and len(step.logit_rows):
            rows = torch.tensor(step.logit_rows, dtype=torch.int64, device=self._device)
            logits = _to_host(self.model.head(hidden[rows])[0])
            np.multiply(logits, np.float32(self.program.head.scale), out=step.logits)

    def _fall_back(self, error: Exception, monitor: Monitor) -> None:
        monitor.warn(f"Compiling failed, so the model runs uncompiled: {first_line(error)}")
        self._drop_compiler()
        self.compile_mode = "off"

    def _drop_compiler(self) -> None:
        for stage in self._model.stages if self._model else ():
            stage.compiled = None
        for sequence in self._sequences:
            sequence.graph = None
        if self._compiler:
            self._compiler.close()
        self._compiler, self._uses_graphs = None, False


def _to_host(values: Tensor) -> Floats:
    return values.cpu().float().contiguous().numpy()
