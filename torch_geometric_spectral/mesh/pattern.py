"""``Pattern``: the entries that the matrices of a mesh have off their diagonals.

The stiffness, the consistent mass and the gradients all have an entry for each side of
a cell. The sides are therefore numbered once, and each matrix only adds up its terms.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from .keys import distinct_keys
from .shape import chunks, corner_pairs


class Pattern(NamedTuple):
    """The distinct sides of a mesh. Side ``s`` has two *arrows*: number ``2 s`` leads
    from its lower vertex to its higher one, and number ``2 s + 1`` leads back."""

    cell: np.ndarray  # [F, corners]: the vertices of each cell.
    side: np.ndarray  # [F, pairs]: the side between each of a cell's ``corner_pairs``.
    num_sides: int
    # Entry (i, j) is the arrow from i to j. A side may join a vertex to itself, as when
    # it spans a whole period, and then has no entries. Nor have those of flat cells.
    arrows: scipy.sparse.csr_array

    def around(self, on_cells: np.ndarray) -> np.ndarray:
        """Returns the sum of these values over each vertex's cells."""
        sums = np.zeros(self.arrows.shape[0])
        for corner in self.cell.T:
            np.add.at(sums, corner, on_cells)
        return sums

    def symmetric(self, on_sides: np.ndarray) -> scipy.sparse.csr_array:
        """Returns the matrix that has these values on both arrows of each side."""
        arrows = self.arrows
        entries = on_sides[arrows.data >> 1], arrows.indices, arrows.indptr
        return scipy.sparse.csr_array(entries, arrows.shape)


def find_pattern(cell: np.ndarray, solid: np.ndarray, num_nodes: int) -> Pattern:
    """Numbers the sides of the cells in the mask ``solid``."""
    pairs, n = corner_pairs(cell).T, num_nodes
    keys = np.empty((len(cell), len(pairs)), np.int64)
    for rows in chunks(len(cell)):
        corner = cell[rows].T
        for out, (i, j) in zip(keys[rows].T, pairs):
            ends = corner[i], corner[j]
            np.add(np.minimum(*ends) * n, np.maximum(*ends), out=out)
    keys[~solid] = 0  # This is the side from vertex 0 to itself.
    keys, side = distinct_keys(keys.ravel())

    starts = keys.searchsorted(np.arange(n + 1) * n).astype(side.dtype)
    low = keys // max(n, 1)
    high = (keys - low * n).astype(side.dtype)
    # A sum of sparse matrices drops its zeros. So for now the arrows count from 1, and
    # those from a vertex to itself are 0.
    forth, back = (
        np.arange(first, 2 * len(keys) + 1, 2, dtype=side.dtype) * (low < high)
        for first in (1, 2)
    )
    upper, lower = (
        scipy.sparse.csr_array((arrow, high, starts), (n, n)) for arrow in (forth, back)
    )
    arrows = upper + lower.T
    arrows.data -= 1
    return Pattern(cell, side.reshape(-1, len(pairs)), len(keys), arrows)
