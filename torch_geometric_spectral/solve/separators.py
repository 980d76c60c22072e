"""Where a graph is easy to cut, which tells what a solve will meet."""

from typing import Optional

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import breadth_first_order, connected_components

from .dissection import breadth_first_levels, dissect
from .peel import peel
from .problem import Problem

_PLANAR = 4  # A planar graph's separators, squared, hold so many times its entries.
_FRONT_WORK = 2  # Eliminating a separator takes so many times its size, cubed.
_WEAK = (1e-5, 1e-9, 1e-13)  # Entries below each of these are cut in turn.


def sweep(matrix: scipy.sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """A breadth-first order from a remote node, and the sizes of its levels."""
    start = breadth_first_order(matrix, 0, return_predecessors=False)[-1]
    order, sizes = breadth_first_levels(matrix, start)
    if len(order) < matrix.shape[0]:  # Entries of zero cut the matrix apart.
        rest = np.setdiff1d(np.arange(matrix.shape[0], dtype=order.dtype), order)
        return np.append(order, rest), np.append(sizes, len(rest))
    return order, sizes


def is_thin(matrix: scipy.sparse.csr_array, levels: np.ndarray) -> bool:
    """Whether the graph has separators as small as a planar graph's.

    Each level is a separator, and elimination turns a separator into a dense block.
    """
    return int(levels.max()) ** 2 <= _PLANAR * matrix.nnz


def thick_core(
    matrix: scipy.sparse.csr_array, levels: np.ndarray
) -> Optional[scipy.sparse.csr_array]:
    """The graph without the trees and chains that hang from it, unless that is thin."""
    if is_thin(matrix, levels):
        return None
    dominant = matrix + scipy.sparse.diags_array(2 * abs(matrix).sum(axis=1))
    core = peel(dominant)[2]
    return None if is_thin(core, sweep(core)[1]) else core


def fill_work(matrix: scipy.sparse.csr_array, levels: np.ndarray) -> float:
    """Roughly the operations of a factorisation, or 0 without a thick core."""
    if (core := thick_core(matrix, levels)) is None:
        return 0
    # A few long edges widen all levels, though the graph may still be easy to cut.
    separators = np.concatenate([np.bincount(tier.part) for tier in dissect(core)])
    return _FRONT_WORK * float((separators.astype(float) ** 3).sum())


def weak_link_bound(problem: Problem, num: int) -> float:
    """An upper bound on eigenvalue ``num``, from pieces that hang by weak entries.

    On each such piece, the null vector is nearly an eigenvector of its own.
    """
    n, row, col, entries = problem.off_diagonal
    bound, size = np.inf, np.abs(entries)
    for weak in _WEAK:
        strong = size >= weak
        if problem.null is None or strong.all():
            break
        kept = scipy.sparse.csr_array(
            (size[strong], (row[strong], col[strong])), (n, n)
        )
        count, piece = connected_components(kept, connection='strong')
        if count < num:
            break
        cut = (piece[row] != piece[col]) * size * problem.null[row] * problem.null[col]
        quotients = np.bincount(piece[row], cut) / np.bincount(piece, problem.null**2)
        bound = min(bound, 2 * np.partition(quotients, num - 1)[num - 1])
    return float(bound)
