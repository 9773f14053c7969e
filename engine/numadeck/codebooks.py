"""The tables that the IQ3, IQ2 and IQ1 formats point into. They come from the gguf package."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from numadeck.formats import Format


@cache
def codebook(format: Format) -> NDArray[np.int8]:
    """[entries, 4 or 8 values], without their signs."""
    from gguf import quants

    kind = getattr(quants, format.upper())
    kind.init_grid()
    return np.asarray(kind.grid.reshape(kind.grid_shape), np.int8)


def packed_ranks(format: Format) -> NDArray[np.uint32]:
    """As the native kernels read it: see `Panels::codebook`."""
    values = codebook(format)
    ranks = np.searchsorted(np.unique(values), values).astype(np.uint8)
    nibbles = ranks[:, :4] | ranks[:, 4:] << 4 if ranks.shape[1] == 8 else ranks
    return np.ascontiguousarray(nibbles).view(np.uint32).ravel()
