"""Laplace's equation on one shape, with values prescribed on its fixed vertices.

Let ``f`` stand for the free vertices and ``b`` for the fixed ones. The solution has
``L_ff u_f = -L_fb u_b``. This file assembles and factorises that system on the host, in
float64. ``extension.py`` applies it to batches, and gives it its derivatives.
"""

from typing import Any, Optional

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.linalg import splu

from ..inputs.components import components
from ..solve.blocks import HOST, SparseMatrix
from ..solve.conjugate_gradients import conjugate_gradients
from ..solve.ldl import LDL, fill_work
from .cells import solid_cells
from .cotangent import CotangentLaplacian
from .delaunay import CloudLaplacian, DelaunayLaplacian
from .domain import Domain
from .laplacian import Assembled
from .shape import Shape, distinct_cells, distinct_rows

# SciPy's factorisation is the faster one for up to so many unknowns, on a surface and
# in a volume. Beyond that, the package's own is faster.
_SMALL_SURFACE, _SMALL_VOLUME = 50_000, 5_000
# A factorisation of more operations than this would take gigabytes. Conjugate gradients
# then take its place, and shrink the residual by the factor _TOLERANCE.
_MAX_WORK, _TOLERANCE = 5e11, 1e-12
# Two Laplacians of a mesh are taken to be the same if their masses agree this closely.
_SAME_MASS = 1e-3


class DirichletProblem:
    """The factorised problem of one shape. Its signals are arrays ``[N, F]``, with a
    row for each of the user's vertices.

    Args:
        shape: The shape, as the user gave it.
        first: For each row, the first row that is a copy of the same vertex.
        fixed: The mask of the fixed rows.
        mass: The mass that the shape's basis stores.
    """

    def __init__(
        self, shape: Shape, first: np.ndarray, fixed: np.ndarray, mass: np.ndarray
    ) -> None:
        roots, vertex = np.unique(first, return_inverse=True)
        held = fixed[roots]
        # These are the cells that L sums over, with their corners named by their rows.
        (graph, _), self.cell = _matrices_of_basis(shape, roots, vertex, held, mass)
        stiffness = graph.to_scipy() - scipy.sparse.diags_array(graph.degree())

        # A component without a fixed vertex has no unknowns, and so gets zeros.
        label = components(graph)[1]
        (unknown,) = np.nonzero(~held & np.isin(label, label[held]))
        n, (rows,) = len(vertex), np.nonzero(fixed)
        # 'copy' gives each row the value of its vertex. 'mean' gives each fixed vertex
        # the mean of its rows, and has no entry that could read a free row.
        copy = scipy.sparse.csr_array((np.ones(n), (np.arange(n), vertex)))
        share = 1 / np.bincount(vertex)[vertex[rows]]
        mean = scipy.sparse.csr_array((share, (vertex[rows], rows)), (len(held), n))
        self._to_rows, self._on_fixed = copy[:, unknown], copy @ mean
        self._load = -(stiffness[unknown] @ mean)
        self._factors = _factorise(stiffness[unknown][:, unknown], shape.is_volume)

    def extend(self, x: np.ndarray, transposed: bool) -> np.ndarray:
        """Returns the solution with the fixed rows of ``x``, or applies the transpose
        of that linear map."""
        first, last = self._load, self._to_rows
        first, last = (last.T, first.T) if transposed else (first, last)
        return last @ self._factors.solve(first @ x) + self._on_fixed @ x

    def solve(self, source: np.ndarray) -> np.ndarray:
        """Returns the ``u`` that is zero on the fixed vertices, and elsewhere has
        ``L u = source``. The sources on the copies of a vertex add up."""
        return self._to_rows @ self._factors.solve(self._to_rows.T @ source)


def _matrices_of_basis(
    shape: Shape,
    roots: np.ndarray,
    vertex: np.ndarray,
    fixed: np.ndarray,
    mass: np.ndarray,
) -> tuple[Assembled, Optional[np.ndarray]]:
    """Returns the matrices that the basis came from, and the given cells that they sum
    over, if they are those of linear elements. ``roots`` has each vertex's first row,
    ``vertex`` each row's vertex, and ``fixed`` marks vertices. A basis does not record
    the option ``delaunay``, but the edges that it flips change the mass."""

    def domain(kept: np.ndarray, welded: np.ndarray) -> tuple[Domain, Any]:
        """Takes the rows that welding keeps, and each row's position among them."""
        own, cell, cells = shape._replace(pos=shape.pos[kept]), shape.cell, None
        if cell is not None:
            cell = cell[distinct_cells(welded[cell])]
            own = own._replace(cell=welded[cell])
            cells = solid_cells(own, fixed[vertex[kept]])
            cell = cell[cells.solid]
        ids = {'welded': welded, 'joined': vertex[kept], 'vertex': vertex}
        return Domain(shape, own, cells, fixed=fixed, checksum=0, **ids), cell

    def error(matrices: Assembled) -> float:
        return np.abs(matrices.mass - np.bincount(vertex, mass)).max()

    if shape.cell is None:
        return CloudLaplacian(domain(roots, vertex)[0]).whole(), None
    # Copies on periodic sides must stay apart, or their cells would span the mesh.
    apart, cell = domain(*distinct_rows(np.column_stack([shape.pos, vertex])))
    cotangent = CotangentLaplacian(apart).whole()
    if shape.is_volume or error(cotangent) <= _SAME_MASS * np.median(mass):
        return cotangent, cell
    try:
        delaunay = DelaunayLaplacian(domain(roots, vertex)[0]).whole()
    except (ImportError, ValueError):  # The transform would have raised that too.
        return cotangent, cell
    is_flipped = 2 * error(delaunay) < error(cotangent)
    return (delaunay, None) if is_flipped else (cotangent, cell)


def _factorise(matrix: scipy.sparse.csr_array, is_volume: bool) -> Any:
    """Returns an object whose ``solve`` multiplies arrays by the matrix's inverse."""
    if matrix.shape[0] <= (_SMALL_VOLUME if is_volume else _SMALL_SURFACE):
        return _SmallFactors(matrix)
    return _LargeFactors(matrix)


class _SmallFactors:
    def __init__(self, matrix: scipy.sparse.csr_array) -> None:
        # These options make SuperLU treat the matrix as positive definite.
        options = {'SymmetricMode': True}
        factors = splu(matrix.tocsc(), 'MMD_AT_PLUS_A', 0, options=options)
        self.solve = factors.solve
        # The memory cache counts only arrays. This one is as large as the factors, and
        # takes no memory itself, since it is never written.
        self._size = np.empty(factors.nnz, dtype='f8, i4')


class _LargeFactors:
    def __init__(self, matrix: scipy.sparse.csr_array) -> None:
        matrix.sort_indices()
        self._diagonal = torch.from_numpy(matrix.diagonal())[:, None]
        method = LDL if fill_work(matrix) <= _MAX_WORK else SparseMatrix
        self._matrix: Any = method(matrix, torch.float64, HOST)

    def solve(self, b: np.ndarray) -> np.ndarray:
        right = torch.from_numpy(np.ascontiguousarray(b))
        if isinstance(self._matrix, LDL):
            return self._matrix.solve(right).numpy()
        finite, out = right.isfinite().all(0), torch.empty_like(right)
        conjugate_gradients(
            lambda p, buffer: self._matrix.add_product(p, buffer.zero_()),
            right,
            out,
            _TOLERANCE,
            max_steps=10 * len(b),
            precondition=lambda r: r / self._diagonal,
        )
        return out.where(finite, torch.nan).numpy()
