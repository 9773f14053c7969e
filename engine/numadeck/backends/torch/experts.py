"""Routed experts. Only the chosen ones are computed, each once for all of its tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

from numadeck.architectures import operations as spec
from numadeck.backends.torch.layers import Projection
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.operations import NormedOperation, Perceptron, Values

_SCORINGS: dict[spec.Scoring, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


def listing_of(op: spec.RouteExperts) -> str:
    """The name among a step's values of the experts that it chose: [tokens, top_k]."""
    return f"@chosen for {op.up.weight.name}"


class RouteExperts(NormedOperation):
    is_static = False

    def __init__(self, op: spec.RouteExperts, loader: Loader) -> None:
        routing = self._routing = op.routing
        named = tuple(each for each in (op.router, routing.chosen) if isinstance(each, str))
        super().__init__(op, (op.target,), loader, named)
        self.router = op.router if isinstance(op.router, str) else Projection([op.router], loader)
        self.selection_bias, self.expert_scales = (
            loader.vector(each) if each else None
            for each in (routing.selection_bias, routing.expert_scales)
        )
        loader.stacks(op)
        self._experts = [Perceptron(op, loader, item) for item in range(op.count)]
        self.listing = listing_of(op)

    def __call__(self, values: Values) -> None:
        inputs, router = self._input(values), self.router
        # Router logits rounded to 16 bits would tie, and send tokens to other experts.
        logits = values[router].float() if isinstance(router, str) else router(inputs.float())[0]
        chosen, weights = self._route(logits, values)
        values[self.listing] = chosen
        if len(inputs) == 1:
            outputs = torch.cat([self._experts[index](inputs) for index in chosen[0].tolist()])
        else:
            outputs = self._run_grouped(inputs, chosen)
        weighted = outputs.view(*chosen.shape, -1) * weights.unsqueeze(2)
        self._store(values, self.writes[0], weighted.sum(1).to(inputs.dtype))

    def _route(self, logits: Tensor, values: Values) -> tuple[Tensor, Tensor]:
        routing = self._routing
        if routing.softcap:
            logits = (logits / routing.softcap).tanh() * routing.softcap
        scores = _SCORINGS[routing.scoring](logits)
        ranks = scores if self.selection_bias is None else scores + self.selection_bias
        if routing.groups > 1:
            groups = torch.unflatten(ranks, 1, (routing.groups, -1))
            merit = groups.topk(min(2, groups.shape[2])).values.sum(2)
            best = merit.topk(routing.top_groups).indices
            exclusion = torch.full_like(merit, -torch.inf).scatter(1, best, 0.0)
            ranks = (groups + exclusion.unsqueeze(2)).flatten(1)
        chosen = values[routing.chosen].long() if routing.chosen else ranks.topk(routing.top_k)[1]
        weights = scores.gather(1, chosen)
        if routing.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if self.expert_scales is not None:
            weights = weights * self.expert_scales[chosen]
        return chosen, weights

    def _run_grouped(self, inputs: Tensor, chosen: Tensor) -> Tensor:
        """Each choice's output, in the order of `chosen`."""
        choices = chosen.flatten().cpu()  # The one wait for the device.
        counts = choices.bincount(minlength=len(self._experts)).tolist()
        order = choices.argsort(stable=True).to(inputs.device)
        batches = inputs[order // chosen.shape[1]].split_with_sizes(counts)
        grouped = torch.cat(
            [run(batch) for run, batch in zip(self._experts, batches, strict=True) if len(batch)]
        )
        return torch.empty_like(grouped).index_copy_(0, order, grouped)
