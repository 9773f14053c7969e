"""Compile control: torch.compile or TorchScript over a model's stages."""

import types
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from numadeck.backends.torch.operations import Values
from numadeck.backends.torch.stages import Body, CompiledStage, Stage
from numadeck.hardware.compiling import compile_cache_folder, compile_readiness
from numadeck.hardware.probe import DeviceKind
from numadeck.settings import CompileMode

# Layers share graphs, but each kind of stage needs one for a token and one for several.
_MOST_GRAPHS = 64


def obstacles(mode: CompileMode, kind: DeviceKind) -> tuple[str, ...]:
    """What this mode needs and does not find. `force` looks for nothing."""
    if mode == "script" and not hasattr(torch.jit, "trace"):
        return (f"torch {torch.__version__} no longer ships TorchScript",)
    return compile_readiness(kind).missing if mode == "on" else ()


def inductor_options(kind: DeviceKind) -> dict[str, Any]:
    """The tuning options that this torch knows. Autotuning chooses among GPU kernels."""
    from torch._inductor import list_options

    wanted = {
        "max_autotune": kind == "cuda",
        "coordinate_descent_tuning": kind == "cuda",
        "use_mixed_mm": True,
        "force_fuse_int_mm_with_mul": True,
    }
    known = set(list_options())
    return {name: value for name, value in wanted.items() if name in known}


class Inductor:
    """torch.compile with dynamic shapes. Stages compile when they first run."""

    def __init__(self, stages: list[Stage], kind: DeviceKind) -> None:
        # Dynamo keeps graphs on the code object; a copy keeps this model's apart from others'.
        self._code = Body.forward.__code__.replace()
        function = types.FunctionType(self._code, Body.forward.__globals__)
        options = inductor_options(kind)
        compiled = torch.compile(function, dynamic=True, fullgraph=True, options=options)
        for stage in stages:
            if stage.is_static:
                stage.compiled = types.MethodType(compiled, Body(stage.steps, stage.outputs))

    def graph_count(self) -> int:
        return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    @contextmanager
    def running(self) -> Iterator[None]:
        from torch.fx.experimental import _config as shapes

        with (
            torch.compiler.set_stance("default"),
            torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS, specialize_float=True),
            # Otherwise sizes that are equal by chance when compiling must stay equal.
            shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            yield

    def warming_up(self) -> AbstractContextManager[None]:
        from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

        return temporary_cache_dir(str(compile_cache_folder()))

    def close(self) -> None:
        torch._dynamo.eval_frame.remove_from_cache(self._code)


class Script:
    """TorchScript. Each stage is traced once for a single token and once for several."""

    def __init__(self, stages: list[Stage]) -> None:
        self._traces = 0
        for stage in stages:
            if stage.is_static:
                stage.compiled = self._traced(Body(stage.steps, stage.outputs))

    def graph_count(self) -> int:
        return self._traces

    def running(self) -> AbstractContextManager[None]:
        # The optimiser would fold unpacking into constants: a full-precision copy of the model.
        return torch.jit.optimized_execution(False)  # type: ignore[attr-defined]

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        yield

    def close(self) -> None:
        """Traces go with their stages."""

    def _traced(self, body: Body) -> CompiledStage:
        traces: dict[bool, CompiledStage] = {}

        def run(inputs: Values) -> tuple[Tensor, ...]:
            is_single = len(next(iter(inputs.values()))) == 1
            if is_single not in traces:
                # The tracer warns of its own deprecation, and of branches on the token count.
                with warnings.catch_warnings(action="ignore"):
                    traces[is_single] = torch.jit.trace(body, (inputs,), check_trace=False)  # type: ignore[no-untyped-call]
                self._traces += 1
            return traces[is_single](inputs)

        return run


class _CompileBan:
    """Keeps torch.compile off in the whole process for as long as any model asks for that."""

    def __init__(self) -> None:
        self._holders = 0
        self._stance = ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        if self._holders == 0:
            self._stance.enter_context(torch.compiler.set_stance("force_eager"))
        self._holders += 1
        try:
            yield
        finally:
            self._holders -= 1
            if self._holders == 0:
                self._stance.close()


compile_banned = _CompileBan()
