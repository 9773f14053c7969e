"""Compares each kernel with its plain twin at load, on the model's own shapes and weights."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from numadeck.architectures.operations import RouteExperts
from numadeck.architectures.program import parts_in, weights_in
from numadeck.architectures.sparse import Choose
from numadeck.backends.batch import Batch
from numadeck.backends.solo import trial_batch
from numadeck.backends.torch import sparse_trials
from numadeck.backends.torch.assembly import Loaded
from numadeck.backends.torch.experts import listing_of
from numadeck.backends.torch.fast_paths import first_line
from numadeck.backends.torch.fused import PRODUCTS
from numadeck.backends.torch.memory import is_out_of_memory
from numadeck.backends.torch.network import Network, run_step
from numadeck.backends.torch.operations import Values
from numadeck.backends.torch.span_tables import MOST_REPLAYED
from numadeck.monitor import Monitor
from numadeck.planning.plan import LoadPlan

# Steps of one sequence, which between them take every way through the kernels.
TRIAL_ROWS = (MOST_REPLAYED + 3, 19, 3, 1)
# Of a row's length. A rounded KV cache alone differs by half of the first.
_LEAST_TOLERANCE, _ROUNDINGS = 0.02, 16


def drop_faulty_kernels(
    model: Network, plan: LoadPlan, operations: Iterable[Loaded], monitor: Monitor
) -> None:
    """Layers that are alike share their compiled kernels, so the first stands for all."""
    formats = {each.name: each.format for each in plan.weights}
    kinds: dict[object, Loaded] = {}
    for each in operations:
        if each.fused is None:
            continue
        weights = tuple((own.shape, formats.get(own.name)) for own in weights_in(each.op))
        numbers = (*parts_in(each.op, int), *parts_in(each.op, float))
        manner = getattr(each.op, "activation", ""), each.fused.variant
        kinds.setdefault((type(each.op), manner, weights, numbers), each)
    for done, each in enumerate(kinds.values()):
        assert each.fused is not None
        monitor.check()
        monitor.progress("Compiling", done, len(kinds), "steps")
        batches = _batches(model, plan, sparse_trials.depth(each))
        errors = (_error(model, each, batch) for batch in batches)
        _drop_if_faulty(model, each.fused.kernel, errors, monitor)
    monitor.progress("Compiling", len(kinds), len(kinds), "steps")


def drop_faulty_head(model: Network, monitor: Monitor) -> None:
    """It often has a format of its own."""

    def errors() -> Iterator[float]:
        for rows in TRIAL_ROWS[-2:] if (head := model.head) else ():
            assert head is not None
            hidden = _normal(model, rows, model.program.hidden_size)
            yield float(_row_errors(model.logits(hidden), head(hidden)[0]).max())

    _drop_if_faulty(model, PRODUCTS, errors(), monitor)


def _drop_if_faulty(model: Network, name: str, errors: Iterable[float], monitor: Monitor) -> None:
    if name not in model.dropped and (problem := _problem(model.dtype, errors)):
        monitor.warn(f"The {name} {problem} on {model.device}; using the slower plain ones.")
        model.drop([name])


def _batches(model: Network, plan: LoadPlan, depth: int) -> Iterator[Batch]:
    """The first ends at `depth`, if it is no longer than that and the context allows."""
    sizes = [min(wanted, plan.batch) for wanted in TRIAL_ROWS]
    position = max(0, min(depth - sum(sizes[:1]), plan.cache.context - sum(sizes)))
    for turn, count in enumerate(sizes):
        is_new = position + count > plan.cache.context or not model.program.is_causal
        position = 0 if is_new else position
        yield trial_batch(model.program, plan, position, count, turn % 2)
        position += count


def _problem(dtype: torch.dtype, errors: Iterable[float]) -> str | None:
    tolerance = max(_LEAST_TOLERANCE, _ROUNDINGS * torch.finfo(dtype).eps)
    try:
        for error in errors:
            if not error <= tolerance:
                return f"disagree with their reference (relative error {error:.2g})"
    except Exception as failure:  # Triton's compiler and its driver raise types of their own.
        if is_out_of_memory(failure):
            raise
        return f"failed ({first_line(failure)})"
    return None


def _error(model: Network, loaded: Loaded, batch: Batch) -> float:
    """The kernel goes first, so that it cannot profit from what its twin leaves in a cache."""
    fused, results = loaded.fused, []
    assert fused is not None
    inputs = model.prepare(batch, steps=[fused, *loaded.plain])
    start = inputs.values | _random_values(model, loaded, len(batch.inputs))
    start |= sparse_trials.made_up_past(loaded, batch.spans[0], model.device, model.dtype)
    for steps in ([fused], loaded.plain):
        values = dict(start)
        for step in steps:
            run_step(step, values, inputs)
        results.append(
            (values, [each.reshape(1, -1).clone() for each in fused.kept(batch.spans[0])])
        )
    (fast, fast_state), (plain, plain_state) = results
    if isinstance(op := loaded.op, Choose):
        return sparse_trials.choice_error(op, fast[op.target], plain[op.target])
    rows = sparse_trials.telling_rows(loaded, batch.spans[0])
    by_target = [_row_errors(fast[name][rows], plain[name][rows]) for name in fused.writes]
    errors = torch.stack(by_target or [torch.zeros(1, device=model.device)]).amax(0)
    if isinstance(loaded.op, RouteExperts):
        # Rounding may settle a close call differently, but not often.
        ours, theirs = (each[listing_of(loaded.op)].sort(1).values for each in (fast, plain))
        is_alike = (ours == theirs).all(1)
        if int((~is_alike).sum()) <= max(2, len(errors) // 3):
            errors = errors * is_alike
    states = (_row_errors(*pair) for pair in zip(fast_state, plain_state, strict=True))
    return float(torch.cat([errors, *states]).max())


def _row_errors(fast: Tensor, plain: Tensor) -> Tensor:
    fast, plain = fast.float(), plain.float()
    sizes = plain.square().sum(1)
    return ((fast - plain).square().sum(1) / (sizes + sizes.mean() + 1e-30) * 2).sqrt()


def _random_values(model: Network, loaded: Loaded, rows: int) -> Values:
    """A residual starts small, so that it hides no error in what is added to it."""
    assert loaded.fused is not None
    op, random, values = loaded.op, np.random.default_rng(rows), {}
    for name in (name for name in loaded.fused.reads if not name.startswith("@")):
        width = loaded.widths[name]
        if isinstance(op, RouteExperts) and name == op.routing.chosen:
            own = torch.from_numpy(random.integers(0, op.count, (rows, width)))
            values[name] = own.to(model.device)
        elif name not in values:
            size = 1.0 if name == loaded.fused.reads[0] or name not in loaded.fused.writes else 0.01
            values[name] = size * _normal(model, rows, width, seed=len(values))
    return values


def _normal(model: Network, rows: int, width: int, seed: int = 0) -> Tensor:
    values = np.random.default_rng((rows, seed)).standard_normal((rows, width), np.float32)
    return torch.from_numpy(values).to(model.device, model.dtype)
