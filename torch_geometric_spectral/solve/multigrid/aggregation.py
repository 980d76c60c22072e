"""Makes the prolongation of smoothed aggregation (Vaněk, Mandel and Brezina 1996).

Each aggregate gives one column, which starts as the aggregate's indicator function. A
step of Jacobi's method then rounds off its edges, so that the columns can combine into
smooth functions.

Everything here follows the matrix's entries, and never positions. So parts of a shape
that nearly touch are not joined, and a thin part is coarsened along itself.
"""

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

# An edge is strong if its weight is at least this share of the heaviest weights at its
# two ends. Only strong edges hold an aggregate together.
_STRONG = 0.1
# A node is stiff if its diagonal entry is over this many times that of a neighbour.
_STIFF = 8
# The sizes of a row's entries add up to twice its diagonal entry if all others are
# negative. Obtuse cells raise that factor, and in a typical row it may be this large.
_MOST_ABSOLUTE_SUM = 3.2
_DAMPING = 1.8  # This is the length of Jacobi's step. It is stable up to 2.
_NEGLIGIBLE = 0.05  # Interpolation weights below this are dropped, to keep P sparse.


def is_like_a_laplacian(matrix: csr_array, flat: np.ndarray) -> bool:
    """Returns whether the entries off the diagonal are mostly negative. Only then are
    the low modes nearly constant on an aggregate. In elasticity they are not."""
    ratio = 1 / (jacobi_scaling(matrix, flat) * matrix.diagonal())
    return bool(np.median(ratio) <= _MOST_ABSOLUTE_SUM)


def stiff_nodes(matrix: csr_array, flat: np.ndarray) -> np.ndarray:
    """Returns a mask of the nodes that must not be aggregated.

    A nearly flat cell ties its corners together by huge entries of both signs. Neither
    smoothing nor an aggregate can keep such a tie, and both would stall on it. So these
    corners stay single nodes on all grids, and the coarsest solves for them exactly.
    """
    diagonal = matrix.diagonal() * flat**2
    neighbours = diagonal[matrix.indices]
    return diagonal > _STIFF * np.minimum.reduceat(neighbours, matrix.indptr[:-1])


def jacobi_scaling(matrix: csr_array, flat: np.ndarray) -> np.ndarray:
    """Returns the diagonal ``S`` of Jacobi's step ``x + S (b - A x)``.

    It divides by each row's absolute sum, so no eigenvalue of ``S A`` exceeds 1, and
    none needs estimating (Baker, Falgout, Kolev and Yang 2011).
    """
    return flat / (abs(matrix) @ flat)


def prolongation(
    matrix: csr_array, flat: np.ndarray, scaling: np.ndarray, stiff: np.ndarray
) -> csr_array:
    """Returns ``P``, whose last columns belong to the ``stiff`` nodes.

    ``flat`` is the positive vector that stands for a constant function. If the matrix
    maps it to zero, then it is the sum of the columns.
    """
    label = _aggregates(_strong_edges(matrix, flat, stiff), stiff)
    pointers = np.arange(len(label) + 1, dtype=label.dtype)
    indicators = csr_array((flat, label, pointers))
    change = matrix @ indicators
    row = _rows(change)
    change.data *= (-_DAMPING * scaling * ~stiff)[row]
    # What a row drops goes to its own aggregate, so that the row keeps its sum.
    negligible = np.abs(change.data) < _NEGLIGIBLE * flat[row]
    dropped = np.bincount(row, change.data * negligible, len(label))
    change.data[negligible] = 0
    return csr_array((flat + dropped, label, pointers)) + change


def _rows(matrix: csr_array) -> np.ndarray:
    """Returns the row of each stored entry."""
    return np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))


def _strong_edges(matrix: csr_array, flat: np.ndarray, stiff: np.ndarray) -> csr_array:
    """Returns the weights of the strong edges between nodes that are not stiff."""
    row, col = _rows(matrix), matrix.indices
    free = (flat * ~stiff).astype(np.float32)
    weight = -matrix.data.astype(np.float32) * (free[row] * free[col])
    root = np.sqrt(np.maximum.reduceat(weight, matrix.indptr[:-1]).clip(min=0))
    weight *= weight > _STRONG * (root[row] * root[col])
    strong = csr_array((weight, col.copy(), matrix.indptr.copy()), matrix.shape)
    strong.eliminate_zeros()
    return strong


def _aggregates(strong: csr_array, stiff: np.ndarray) -> np.ndarray:
    """Returns each node's aggregate, which holds nodes up to two strong edges from its
    root. The roots are a maximal set of nodes that are at least three edges apart,
    found in parallel rounds as by Bell, Dalton and Olson (2012)."""
    n = strong.shape[0]
    reach = csr_array(strong + scipy.sparse.eye_array(n, dtype=np.float32))
    priority = np.random.default_rng(0).permutation(n).astype(np.int32) + 1
    is_root, near = np.zeros(n, dtype=bool), np.zeros(n, dtype=np.int32)
    open_nodes, of_open, around, of_around = np.arange(n), reach, np.arange(n), reach
    while len(open_nodes) > 0:
        # An open node becomes a root if no open node within two edges outranks it. All
        # nodes within two edges of a root are then closed, by a priority of zero.
        near[around] = _largest(of_around, priority)
        roots = open_nodes[_largest(of_open, near) == priority[open_nodes]]
        is_root[roots] = True
        priority[reach[reach[roots].indices].indices] = 0
        (open_nodes,) = priority.nonzero()
        of_open = reach[open_nodes]
        (around,) = np.bincount(of_open.indices, minlength=n).nonzero()
        of_around = reach[around]

    # The labels count from 1 for now. Each root takes its neighbours, and each other
    # node joins the aggregate to which it has the heaviest edge.
    label, count = np.zeros(n, dtype=strong.indices.dtype), np.count_nonzero(is_root)
    label[np.r_[np.flatnonzero(is_root & ~stiff), np.flatnonzero(stiff)]] = (
        np.arange(count) + 1
    )
    label = _largest(reach, label)
    rest = strong[label == 0]
    offered = label[rest.indices]
    # Read as integers, the bits of positive floats are ordered as the floats are.
    bits = rest.data.view(np.int32).astype(np.int64) * (offered > 0)
    best = np.maximum.reduceat(bits << 32 | offered, rest.indptr[:-1])
    label[label == 0] = best & 0xFFFFFFFF
    return label - 1


def _largest(rows: csr_array, values: np.ndarray) -> np.ndarray:
    """Returns, for each row, the largest of the values at its entries' columns."""
    return np.maximum.reduceat(values.take(rows.indices), rows.indptr[:-1])
