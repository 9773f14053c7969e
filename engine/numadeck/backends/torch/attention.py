"""Attention over pages. It alone looks at spans, so it stays outside the compiled stages."""

import sys

from torch import Tensor
from torch.nn.functional import pad

from numadeck.architectures.operations import Attend
from numadeck.backends.torch.cache import CacheFormat
from numadeck.backends.torch.fast_paths import (
    FUSED_ATTENTION,
    PIECEWISE_ATTENTION,
    fused_attention,
    piecewise_attention,
    plain_attention,
)
from numadeck.backends.torch.feed import Feed, Reading, View
from numadeck.backends.torch.heads import QUERIES
from numadeck.backends.torch.loading import Loader
from numadeck.backends.torch.operations import Operation, Values
from numadeck.backends.torch.stages import Stage

_CHOSEN, _KEYS, _VALUES = "@chosen", "@keys", "@values"


class Gather(Operation):
    """Copies chosen entries out of the planes and decodes them: in one pass, once compiled."""

    def __init__(self, format: CacheFormat) -> None:
        super().__init__((_CHOSEN, *format.names), (_KEYS, _VALUES))
        self._format = format

    def __call__(self, values: Values) -> None:
        planes = [values[name].flatten(0, 2) for name in self._format.names]
        fields = [plane.index_select(0, values[_CHOSEN]) for plane in planes]
        values[_KEYS], values[_VALUES] = self._format.decode(fields)


class Attention:
    """One layer: stores what `PrepareHeads` made of every row, then attends for each span."""

    def __init__(self, op: Attend, pool: int, format: CacheFormat, loader: Loader) -> None:
        self.is_borrowing = op.key is None
        self.inputs = (QUERIES,) if self.is_borrowing else (QUERIES, *format.names)
        self.outputs = (op.target,)
        self.view = View(pool, op.kv_heads, op.key_width, op.window, op.alibi, op.is_causal)
        self.format = format
        self.planes: list[Tensor] = []
        self.gather = Stage([Gather(format)], {_KEYS, _VALUES})
        self._op = op
        self._attend = fused_attention if FUSED_ATTENTION in loader.fast_paths else plain_attention
        self.sinks = loader.vector(op.sinks).view(op.kv_heads, -1) if op.sinks else None
        has_one_width = op.cache.value_width in (None, op.key_width)
        is_plain = has_one_width and op.sinks is None
        self._reads_pieces = is_plain and PIECEWISE_ATTENTION in loader.fast_paths

    @property
    def most_runs(self) -> int:
        """Over how many runs of slots a span can attend without gathering them."""
        if self.gather.compiled:
            return 0  # Decoding copies the entries anyway, and this is the fastest way to it.
        return sys.maxsize if self._reads_pieces else 1

    def run(self, values: Values, feed: Feed) -> None:
        for plane, name in zip(self.planes, self.inputs[1:], strict=False):
            plane.index_copy_(2, feed.slots, values[name])
        op, queries = self._op, values[QUERIES]
        if len(feed.readings) == 1:
            result = self._read(queries, feed.readings[0])
        else:
            result = queries.new_empty(*queries.shape[:3], op.value_width)
            for reading in feed.readings:
                result[reading.rows] = self._read(queries[reading.rows], reading)
        # Compiled stages would be compiled again for other strides.
        values[op.target] = result.contiguous().view(-1, op.heads * op.value_width)

    def _read(self, queries: Tensor, reading: Reading) -> Tensor:
        """[rows, kv heads, heads of a group, value width]"""
        op, source = self._op, reading.source
        if isinstance(source, Tensor):
            pieces = [self._gathered(source)]
        else:
            decode = self.format.decode
            pieces = [decode([plane.narrow(2, *run) for plane in self.planes]) for run in source]
        mask = reading.mask
        if self.sinks is not None:
            queries, pieces[0], mask = _with_sinks(self.sinks / op.scale, queries, pieces[0], mask)
        if len(pieces) > 1:
            result = piecewise_attention(queries, pieces, op.scale)
        elif reading.is_decoding:
            # A group's heads go in as rows, so that their keys and values are read once.
            result = self._attend(queries, *pieces[0], mask, op.scale)
        else:
            group = queries.shape[2]
            keys, cached = (each.transpose(0, 1).expand(-1, group, -1, -1) for each in pieces[0])
            result = self._attend(queries.permute(1, 2, 0, 3), keys, cached, mask, op.scale)
            result = result.permute(2, 0, 1, 3)
        return result[..., : op.value_width]

    def _gathered(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        values = dict(zip(self.format.names, self.planes, strict=True))
        values[_CHOSEN] = chosen.flatten()
        # A lone entry would need a compiled graph of its own, as sizes of 1 are special.
        self.gather.run(values, eager=chosen.numel() == 1)
        return values[_KEYS].view(*chosen.shape, -1), values[_VALUES].view(*chosen.shape, -1)


def _with_sinks(
    scores: Tensor, queries: Tensor, entries: tuple[Tensor, Tensor], mask: Tensor | None
) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor | None]:
    """Fused kernels know no sinks. So heads get wider, and one more key reads a query's sink from
    there. Eight more values keep the width aligned."""
    queries = pad(queries, (0, 8))
    queries[..., -1] = scores
    keys, values = (pad(each, (0, 8, 0, 1)) for each in entries)
    keys[..., -1, -1] = 1
    return queries, (keys, values), None if mask is None else pad(mask, (0, 1))
