"""The operator of ``matrix_eigenbasis``, which solves ``L v = λ M v`` for a user.

As in finite elements, the matrix ``L`` is called the *stiffness* and ``M`` the *mass*.
A mass is *lumped* if it is diagonal, and *consistent* otherwise.
"""

from typing import Optional

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import torch
import xxhash

from ..inputs.components import Component
from ..inputs.graph import Graph
from ..solve.problem import Problem
from ..solve.spectra import INDEFINITE
from ..solve.ties import NOISE
from .laplacian import Flag, Kind, Laplacian

# The entries (i, j) and (j, i) may differ by this fraction of sqrt(L_ii L_jj).
_ASYMMETRY = 1e-5
# A sum counts as zero if it is at most this many times the rounding error of its terms.
_ROUNDINGS = 4
_EXACT_BITS = 8  # Entries with at most so many bits of mantissa are taken to be exact.
# A mass is singular if, scaled to a diagonal of ones, it has an eigenvalue below this.
_SINGULAR = 1e-12


class MatrixLaplacian(Laplacian):
    """``L v = λ M v``, where ``L`` is positive semi-definite and ``M`` definite."""

    kind = Kind.MATRIX

    def __init__(
        self,
        stiffness: scipy.sparse.csr_array,
        mass: scipy.sparse.csr_array,
        eps: float,
    ) -> None:
        """``eps`` is the machine epsilon of the dtype that the entries came in."""
        self.diagonal, self.mass, self.eps = stiffness.diagonal(), mass.diagonal(), eps
        _check_symmetric('stiffness', stiffness)
        upper = scipy.sparse.triu(stiffness + stiffness.T, k=1) / 2
        self.mass_matrix = None
        if mass.count_nonzero() > len(self.mass):
            _check_symmetric('mass', mass)
            self.mass_matrix = scipy.sparse.csr_array(mass + mass.T) / 2
            self.flags = Flag.CONSISTENT
            _check_definite(self.mass_matrix)
            # Nodes that only the mass couples need an edge too, of weight zero. SciPy
            # drops zeros, so the mass is added as an imaginary part, and removed below.
            upper = upper + 1j * scipy.sparse.triu(self.mass_matrix, k=1)
        graph = mirrored(upper)
        self.graph = graph._replace(weight=graph.weight.real.copy())
        if (self.diagonal < 0).any():  # Subtler indefiniteness shows in the solve.
            raise ValueError(INDEFINITE)

    def key(self, k: int, dtype: torch.dtype) -> str:
        return self.graph.digest('matrix', self.checksum(), self.eps, k, dtype.itemsize)

    def checksum(self) -> int:
        state = xxhash.xxh3_64(self.graph.digest().encode())
        state.update(self.diagonal.tobytes() + self.mass.tobytes())
        if self.mass_matrix is not None:
            state.update(
                mirrored(scipy.sparse.triu(self.mass_matrix)).digest().encode()
            )
        return int.from_bytes(state.digest(), 'little', signed=True)

    def problem(self, component: Component) -> Problem:
        _, nodes, graph = component
        diagonal, null = self.diagonal[nodes], None
        if _rows_sum_to_zero(graph, diagonal, self.eps):
            # The constant vector is then a mode of eigenvalue 0. The diagonal is
            # computed again from the other entries, so that this holds exactly.
            diagonal, null = -graph.degree(), np.ones(len(nodes))
        mass = self.mass_matrix
        mass = self.mass[nodes] if mass is None else mass[nodes][:, nodes]
        return Problem.generalised(graph, diagonal, mass, null)

    def isolated(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.diagonal[nodes], self.mass[nodes]

    def complete(self, basis: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        values, first = basis['values'], basis['vectors'][:, 0].astype(np.float64)
        # Rounded entries can push an eigenvalue of 0 a little below zero. One that lies
        # farther below shows that the matrix is indefinite. The rounding grows with
        # 'scale', which is v' diag(L) v for each component's lowest mode v.
        scale = np.bincount(basis['component'], self.diagonal * first**2, len(values))
        rounding = 4 * _ROUNDINGS * self.eps * scale + NOISE * values.max(axis=1)
        if (values[:, 0] < -rounding).any():
            raise ValueError(INDEFINITE)
        mass = self.mass if self.mass_matrix is None else self.mass_matrix
        basis = basis | {'values': values.clip(min=0)}
        return basis | mass_keys(mass, basis['vectors'])


def mass_keys(
    mass: np.ndarray | scipy.sparse.sparray, vectors: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the entries that a basis stores for its mass.

    A lumped mass is given as a vector, and is stored as it is. Of a consistent mass
    ``M``, the Fourier transforms need only ``M V``, which is stored as ``duals``. The
    key ``mass`` then gets the diagonal of ``M``, scaled to add up to the total mass,
    and the caller must set ``Flag.CONSISTENT``.
    """
    if isinstance(mass, np.ndarray):
        return {'mass': mass.astype(vectors.dtype)}
    diagonal = mass.diagonal()
    lumped = diagonal * (mass.sum() / (diagonal.sum() or 1))
    duals = mass.astype(vectors.dtype) @ vectors
    return {'mass': lumped.astype(vectors.dtype), 'duals': duals}


def mirrored(upper: scipy.sparse.sparray) -> Graph:
    """Returns the graph whose weights are ``upper + upper.T``, even if negative."""
    full = scipy.sparse.csr_array(upper + upper.T)
    full.sort_indices()
    row = np.arange(full.shape[0]).repeat(np.diff(full.indptr))
    return Graph(full.shape[0], row, full.indices.astype(np.int64), full.data)


def _rows_sum_to_zero(graph: Graph, diagonal: np.ndarray, eps: float) -> bool:
    """Whether each row sums to zero, up to its entries' relative rounding ``eps``.

    Any other sums are part of the user's problem, as at a fixed boundary, and must be
    kept however small they are.
    """
    sums = diagonal + graph.degree()
    rounding = eps * (diagonal + np.bincount(graph.row, np.abs(graph.weight)))
    if not (np.abs(sums) <= _ROUNDINGS * rounding).all():
        return False
    # Entries with few digits, such as small integers, add up exactly.
    if not (np.frexp(graph.weight)[0] * 2**_EXACT_BITS % 1).any():
        return not sums.any()
    # The user may have added a term to the diagonal that is smaller than each row's
    # rounding. Such a term adds up over the rows, whereas rounding errors mostly
    # cancel, as 'by_chance' assumes. Half the summed rounding is allowed on top of
    # that, since equal rows have equal errors, which do not cancel.
    by_chance = _ROUNDINGS * np.sqrt(np.square(rounding).sum())
    return bool(abs(sums.sum()) <= by_chance + rounding.sum() / 2)


def check_fixed_rows(
    stiffness: scipy.sparse.csr_array, mass: Optional[scipy.sparse.csr_array] = None
) -> None:
    """Refuses the rows by which finite-element codes fix a node for a linear solve.

    Such a row is zero off the diagonal. It spoils the eigenproblem if the node is still
    coupled to the free ones, by its column of the stiffness or by the ``mass``. Codes
    that clear the column too leave a whole number on the diagonal, mostly 1.
    """
    diagonal = stiffness.diagonal()
    is_free = (stiffness != 0).sum(axis=1) > (diagonal != 0)
    if mass is None:
        coupled = abs(stiffness).T @ is_free > 0
    else:
        coupled = (abs(mass) + abs(mass).T) @ is_free > 0
        coupled &= (diagonal > 0) & (diagonal % 1 == 0)
    if (fixed := coupled & ~is_free).any():
        i = fixed.argmax()
        if mass is None:
            j = (stiffness[:, [i]].toarray().ravel() * is_free).nonzero()[0][0]
            cause = f"'stiffness' is not symmetric: entry ({j}, {i}) is not zero"
        else:
            cause = f"'mass' couples node {i} to others"
        raise ValueError(
            f"{cause}, but row {i} of 'stiffness' is zero off the diagonal, as codes "
            f'leave the row of a fixed node. Leave out the fixed nodes: with '
            f"'free = np.ravel((L != 0).sum(1)) > 1', pass 'L[free][:, free]' and "
            f"'M[free][:, free]', or 'M[free]' for a vector. Then use the basis on "
            f"'x[free]'."
        )


def _check_symmetric(name: str, matrix: scipy.sparse.csr_array) -> None:
    gap, root = (matrix - matrix.T).tocoo(), np.sqrt(np.abs(matrix.diagonal()))
    differs = np.abs(gap.data) > _ASYMMETRY * root[gap.row] * root[gap.col]
    if differs.any():
        i, j = gap.row[differs][0], gap.col[differs][0]
        raise ValueError(
            f"'{name}' is not symmetric: entry ({i}, {j}) is {matrix[i, j]:g}, and "
            f'entry ({j}, {i}) is {matrix[j, i]:g}. If it was divided by a mass, pass '
            f'the stiffness and the mass separately. If the two differ only by '
            f"rounding, take '(L + L.T) / 2'."
        )


def _check_definite(mass: scipy.sparse.csr_array) -> None:
    """Refuses a mass that is not positive definite, without factorising it.

    We solve for a random right-hand side by conjugate gradients. On any other matrix,
    that method meets a direction ``x`` with ``x' M x <= 0``, or does not converge.
    """
    error = ValueError(
        "'mass' is not positive definite. Check the signs of the elements' volumes, or "
        'lump it into a positive vector.'
    )
    root = np.sqrt(mass.diagonal())

    def product(x: np.ndarray) -> np.ndarray:
        out = mass @ (x / root) / root
        if (x * out).sum() < _SINGULAR * (x * x).sum():
            raise error
        return out

    operator = scipy.sparse.linalg.LinearOperator(mass.shape, product, dtype=float)
    right = np.random.default_rng(0).normal(size=len(root))
    if scipy.sparse.linalg.cg(operator, right, rtol=1e-8, maxiter=100_000)[1] != 0:
        raise error
