"""Rounding with error feedback, the GPTQ method. Scales are fixed first, so blocks stay ordinary.

With H = XᵀX = U D Uᵀ for a unit upper triangular U, the outputs' squared error is the sum of
D[k] · (E U)[k]². So column k aims at its weights plus the earlier columns' errors E times U.
"""

import numpy as np

from numadeck import _native
from numadeck.arrays import Bytes, Floats
from numadeck.formats import FORMATS, Format
from numadeck.monitor import Monitor
from numadeck.planning.footprint import ROW_TILE

_DAMPING = 0.3  # Of each input's own energy. A sample has few tokens for so many inputs.
_FLOOR = 0.001  # Of the mean energy.
_PANEL = 128  # Columns that are worked on together.
_GRID_RUN = 16


class Feedback:
    """What the inputs of a matrix, [tokens, columns], say about how to round it."""

    def __init__(self, inputs: Floats, monitor: Monitor) -> None:
        self._monitor = monitor
        energy = np.einsum("ij,ij->j", inputs, inputs)
        damped = (1 + _DAMPING) * energy + np.float32(_FLOOR * energy.mean() + 1e-30)
        self._order = np.argsort(-energy, kind="stable")  # The largest inputs are rounded first.
        sizes = np.sqrt(damped[self._order])
        # With a unit diagonal, fp32 is enough for any inputs.
        factor = self._factor(np.take(inputs, self._order, axis=1) / sizes)
        pivots = factor.diagonal() * sizes
        factor *= sizes[:, None]
        factor /= pivots
        self._shares = factor
        self._importance = (damped / damped.mean()).astype(np.float32)

    def round(self, values: Floats, format: Format) -> Bytes:
        """Some rows of the matrix, as blocks."""
        rows, columns = values.shape
        padding = -columns % FORMATS[format].block_values
        values = np.pad(values, ((0, -rows % ROW_TILE), (0, padding)))
        blocks, grid = _native.fit_scales(values, format, np.pad(self._importance, (0, padding)))
        weights, grid_by_run = values.T[self._order], np.ascontiguousarray(grid.swapaxes(1, 2))
        errors = np.empty_like(weights)
        for start in range(0, columns, _PANEL):
            self._monitor.check()
            panel = slice(start, start + _PANEL)
            aims = weights[panel] + self._shares[:start, panel].T @ errors[:start]
            own = grid_by_run[:, self._order[panel] // _GRID_RUN]
            _native.feed_back(format, weights[panel], own, self._shares[panel, panel], aims)
            errors[panel] = weights[panel] - aims
        values[:, :columns] -= errors[np.argsort(self._order)].T
        _native.write_codes(values, format, blocks, grid)
        return blocks[:rows]

    def _factor(self, inputs: Floats) -> Floats:
        """The upper triangular R with R Rᵀ = XᵀX, but for a diagonal of ones.

        A panel at a time, so that it can be cancelled and XᵀX is never held.
        """
        columns = inputs.shape[1]
        factor = np.zeros((columns, columns), np.float32)
        for stop in range(columns, 0, -2 * _PANEL):
            self._monitor.check()
            start = max(0, stop - 2 * _PANEL)
            panel = inputs[:, :stop].T @ inputs[:, start:stop]
            np.fill_diagonal(panel[start:], 1)
            panel -= factor[:stop, stop:] @ factor[start:stop, stop:].T
            corner = np.linalg.cholesky(panel[start:][::-1, ::-1])[::-1, ::-1]
            factor[start:stop, start:stop] = corner
            factor[:start, start:stop] = panel[:start] @ np.linalg.inv(corner).T
        return factor
