"""Defines what an eigensolver is given, what it returns, and how it can fail.

Graphs, meshes and users' matrices are all turned into a ``Problem``, so that the
solvers need to know only this one form.
"""

from typing import NamedTuple, Optional

import numpy as np
import scipy.sparse

from ..inputs.graph import Graph

# Eigenpairs are held as the ascending eigenvalues, and the eigenvectors as columns.
Pairs = tuple[np.ndarray, np.ndarray]

# Entries that were rounded to float32 may push an eigenvalue of zero below zero, by
# this share of a typical diagonal entry.
_SINGLE_ROUNDING = 2e-6
# Rounding in float64 may lower it further, by this share of the largest diagonal entry.
_DOUBLE_ROUNDING = 1e-13
# A diagonal entry that is this many times larger than the others is an outlier. It
# comes from a penalty, or from a nearly flat cell of a mesh.
OUTLIER = 1e6


class SolverError(RuntimeError):
    """An eigensolver cannot reach the promised accuracy."""


class NeedsFloat64(SolverError):
    """Rounding errors keep the solver from its accuracy, so float64 may succeed."""


class BandLost(SolverError):
    """All wanted eigenvalues are zero, as far as rounding lets anyone tell."""


class Indefinite(ValueError):
    """The matrix has a negative eigenvalue."""


class Spectrum(NamedTuple):
    """The kept modes of one component."""

    values: np.ndarray  # The eigenvalues ascend, and have the shape [count].
    vectors: np.ndarray  # The eigenvectors are columns, in the shape [size, count].
    cutoff: float  # This is the first dropped eigenvalue, or 0 if none is dropped.


class Problem(NamedTuple):
    """The eigenproblem ``unit * A x = λ B x`` of one connected component.

    ``A`` is symmetric and positive semi-definite. Its scale is moved into ``unit``, so
    that its entries lie near 1 and no solver depends on that scale. ``B`` is the
    identity unless there is a ``metric``.

    Args:
        off_diagonal: The entries of ``A`` off its diagonal, as a graph's edge weights.
        diagonal: The diagonal of ``A``.
        null: The null vector, which has positive entries, or None if none is known.
        unit: The factor by which the eigenvalues of ``A`` are multiplied in the result.
        bound: An upper bound on the eigenvalues of ``A``, if one is known.
        mass: The diagonal of the mass matrix, if :meth:`generalised` made the problem.
            Each row of the eigenvectors is then divided by its square root at the end.
        metric: ``B``, which is the mass matrix scaled to a diagonal of ones. It is None
            if the mass matrix is diagonal.
        potential: The entries of ``A r`` divided by those of ``r``, where ``r`` is the
            square root of ``mass``. ``refine`` needs it if there is no null vector.
    """

    off_diagonal: Graph
    diagonal: np.ndarray
    null: Optional[np.ndarray]
    unit: float = 1.0
    bound: Optional[float] = None
    mass: Optional[np.ndarray] = None
    metric: Optional[scipy.sparse.csr_array] = None
    potential: Optional[np.ndarray] = None

    @classmethod
    def generalised(
        cls,
        off_diagonal: Graph,
        diagonal: np.ndarray,
        mass: np.ndarray | scipy.sparse.sparray,
        null: Optional[np.ndarray],
    ) -> 'Problem':
        """Returns the problem for ``L v = λ M v``, where ``L`` has the given entries.

        ``mass`` is ``M``, as a positive definite matrix or as the positive vector of
        its diagonal. ``null`` is a vector with ``L null = 0``, if one is known. The
        rows and columns of both matrices are divided by the square root of the diagonal
        of ``M``, which keeps them symmetric.

        The solvers compute each eigenvalue of such a problem to within 1e-4 of itself.
        For a graph's Laplacian, their errors are relative to the band's top instead.
        """
        _, row, col, entries = off_diagonal
        metric = potential = None
        if not isinstance(mass, np.ndarray):
            scaling = scipy.sparse.diags_array(mass.diagonal() ** -0.5)
            metric = scipy.sparse.csr_array(scaling @ mass @ scaling)
            mass = mass.diagonal()
        root, unit = np.sqrt(mass), typical(diagonal / mass) or 1.0
        if null is None:
            # A row's entries nearly cancel, so they are added in extended precision.
            sums = diagonal.astype(np.longdouble)
            np.add.at(sums, row, entries.astype(np.longdouble))
            potential = sums.astype(np.float64) / mass / unit
        scaled = entries / root[row]
        scaled /= root[col]
        scaled /= unit
        return cls(
            off_diagonal._replace(weight=scaled),
            diagonal / mass / unit,
            None if null is None else null * root,
            unit,
            mass=mass,
            metric=metric,
            potential=potential,
        )

    @property
    def size(self) -> int:
        """The number of nodes."""
        return len(self.diagonal)

    def flat(self) -> np.ndarray:
        """Returns the positive vector that stands for a constant function."""
        if self.null is not None:
            return self.null
        return np.ones(self.size) if self.mass is None else np.sqrt(self.mass)

    def upper_bound(self) -> float:
        """Returns a number that no eigenvalue of ``A`` exceeds, by Gershgorin's theorem
        unless a ``bound`` was given."""
        if self.bound is not None:
            return self.bound
        n, row, _, entries = self.off_diagonal
        return float((self.diagonal + np.bincount(row, np.abs(entries), n)).max())

    def least_value(self) -> float:
        """Returns the lowest eigenvalue that rounding can explain. It is slightly
        negative, and anything lower shows that the matrix is indefinite."""
        size = typical(self.diagonal)
        largest = min(float(np.abs(self.diagonal).max()), OUTLIER * size)
        return -_SINGLE_ROUNDING * size - _DOUBLE_ROUNDING * largest

    def fill(self, zeros: np.ndarray) -> None:
        """Writes ``A`` into a square array of zeros."""
        _, row, col, entries = self.off_diagonal
        zeros[row, col] = entries
        zeros.flat[:: self.size + 1] = self.diagonal

    def to_scipy(self) -> scipy.sparse.csr_array:
        """Returns ``A`` as a SciPy matrix, with 32-bit indices if they suffice."""
        n, _, col, entries = self.off_diagonal
        index = np.int32 if len(col) + n < 2**31 else np.int64
        rowptr, nodes = self.off_diagonal.rowptr(), np.arange(n + 1, dtype=index)
        off_diagonal = (entries, col.astype(index), rowptr.astype(index))
        diagonal = scipy.sparse.csr_array((self.diagonal, nodes[:-1], nodes), (n, n))
        return scipy.sparse.csr_array(off_diagonal, (n, n)) + diagonal


def typical(diagonal: np.ndarray) -> float:
    """Returns the median size of the entries, leaving out the outliers.

    An outlier is an entry over ``OUTLIER`` times the fifth percentile. So low a
    reference recognises penalties even if most nodes have one.
    """
    size = np.sort(np.abs(diagonal))
    ordinary = size.searchsorted(OUTLIER * size[len(size) // 20], side='right')
    return float(size[ordinary // 2])
