"""The grids of a matrix, and the cycle that approximates its inverse with them."""

import math
from typing import Optional

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order
from scipy.sparse.linalg import SuperLU, splu
from torch import Tensor

from .. import blocks
from ..ldl import fill_work
from ..problem import Problem, SolverError, typical
from .aggregation import is_like_a_laplacian, jacobi_scaling, prolongation, stiff_nodes

# A grid is the coarsest if it has at most this many nodes beside the stiff ones.
_COARSEST = 1500
# It is the coarsest too if aggregation would not divide their number by this.
_LEAST_RATIO = 2
# The coarsest grid's factorisation may take this many operations for each entry of the
# finest grid's matrix.
_WORK_PER_ENTRY = 1e5
# A diagonal entry that is this many times the typical one is left to the Lanczos
# iteration, which takes special care of penalties.
_PENALTY = 1e12
# Smoothing takes Jacobi steps of these lengths. They are the reciprocal roots of a
# Chebyshev polynomial of the fourth kind, which damps best in a cycle (Lottes 2023).
_STEPS = [math.sin(math.pi * i / 7) ** -2 for i in (1, 2, 3)]


class Grid:
    """The eigenproblem ``A x = λ B x`` on one grid, with all coarser grids.

    It raises ``SolverError`` if the matrix does not get cheaper by aggregation.

    Args:
        matrix: ``A``.
        metric: ``B``, or None for the identity.
        flat: The positive vector that stands for a constant function.
        stiff: The mask of the nodes that stay single on all grids.
        like: A tensor with the dtype and the device of the blocks.
        entries: The number of entries of the finest grid's matrix.
    """

    coarser: Optional['Grid'] = None
    exact: blocks.SparseMatrix  # The finest grid also keeps A in float64.

    def __init__(
        self,
        matrix: csr_array,
        metric: Optional[csr_array],
        flat: np.ndarray,
        stiff: np.ndarray,
        like: Tensor,
        entries: int,
    ) -> None:
        def convert(sparse: csr_array) -> blocks.SparseMatrix:
            return blocks.SparseMatrix(sparse, like.dtype, like.device)

        self.size, self.like = matrix.shape[0], like
        is_single = like.dtype == torch.float32
        self.matrix = convert(_rounded(matrix, flat) if is_single else matrix)
        self.metric = None if metric is None else convert(metric)
        scaling = jacobi_scaling(matrix, flat)
        self.scaling = torch.from_numpy(scaling[:, None]).to(like)
        num_stiff = np.count_nonzero(stiff)
        up, free = None, self.size - num_stiff
        if free > max(_COARSEST, num_stiff):
            up = prolongation(matrix, flat, scaling, stiff)
        if up is None or _LEAST_RATIO * (up.shape[1] - num_stiff) > free:
            if matrix.nnz == entries:
                raise SolverError('the matrix has no coarser grid')
            self._factors = _factorise(matrix, metric, _WORK_PER_ENTRY * entries)
            return

        down, size = csr_array(up.T), up.shape[1]
        # The coarse matrices are the Galerkin products P' A P and P' B P. So a coarse
        # mode keeps its Rayleigh quotient when it is interpolated.
        coarse = down @ (matrix @ up)
        coarse.sort_indices()
        if coarse.nnz > entries:
            raise SolverError('aggregation makes the matrix denser')
        self.up, self._down = convert(up), convert(down)
        # These weights turn P' into a mean over the nodes that each column covers.
        self._totals = torch.from_numpy(down @ (flat / scaling))[:, None].to(like)
        self.coarser = Grid(
            coarse,
            down @ (up if metric is None else metric @ up),
            np.ones(size),
            np.arange(size) >= size - num_stiff,
            like,
            entries,
        )

    def empty(self, width: int) -> Tensor:
        """Returns an uninitialised block of this grid."""
        return blocks.empty((self.size, width), self.like.dtype, self.like.device)

    def dual(self, x: Tensor) -> Tensor:
        """Returns ``B x``, which is ``x`` itself, uncopied, for the identity."""
        if self.metric is None:
            return x
        return self.metric.product(x)

    def residual(self, x: Tensor, values: Tensor) -> Tensor:
        """Returns ``A x - λ B x`` for each column ``x`` and its value ``λ``."""
        out = torch.mul(self.dual(x), -values, out=self.empty(x.size(1)))
        return self.matrix.add_product(x, out)

    def cycle(self, b: Tensor) -> Tensor:
        """Returns ``T b``, an approximate solution of ``A x = b``, by one V-cycle.

        Smoothing removes the rough part of the error, and the coarser grids remove the
        smooth part. Both smoothings are alike, so ``T`` is symmetric and definite.
        """
        x, buffer = self.empty(b.size(1)), self.empty(b.size(1))
        if self.coarser is None:
            return x.copy_(torch.from_numpy(self._factors.solve(b.cpu().numpy())))

        def residual() -> Tensor:
            return self.matrix.add_product(x, buffer.copy_(b), -1)

        torch.mul(b, _STEPS[0] * self.scaling, out=x)
        for length in _STEPS[1:]:
            x.addcmul_(residual(), self.scaling, value=length)
        self.up.add_product(self.coarser.cycle(self._down.product(residual())), x)
        for length in _STEPS:
            x.addcmul_(residual(), self.scaling, value=length)
        return x

    def white_noise(self, generator: np.random.Generator, width: int) -> Tensor:
        """Returns a block of independent, standard normal entries."""
        entries = generator.standard_normal((self.size, width), np.float32)
        return torch.from_numpy(entries).to(self.like)

    def rough_noise(self, generator: np.random.Generator, width: int) -> Tensor:
        """Returns random columns that detect the vectors which the coarser grids lack.

        Noise that is scaled by the root of the diagonal has a large inner product with
        every vector. Here its mean over each aggregate is removed, so that the product
        stays large only for a vector that varies within an aggregate. The coarser grid
        then adds its own noise, for the vectors that vary within its aggregates.
        """
        if self.coarser is None:
            return self.empty(width).zero_()
        noise = self.white_noise(generator, width) * self.scaling.rsqrt()
        change = self.coarser.rough_noise(generator, width) - self._down.product(noise)
        return noise.addcdiv_(self.up.product(change / self._totals), self.scaling)


def finest_grid(problem: Problem, like: Tensor) -> tuple[Grid, np.ndarray]:
    """Returns the problem's grid, and the breadth-first order in which that has the
    nodes. Neighbours are then close in memory, which makes products faster."""
    diagonal = problem.diagonal
    if not 0 < diagonal.min() <= diagonal.max() < _PENALTY * typical(diagonal):
        raise SolverError('the diagonal has a zero or a penalty')
    matrix = problem.to_scipy()
    order = breadth_first_order(matrix, 0, return_predecessors=False)
    if len(order) < problem.size:
        raise SolverError('entries of zero cut the matrix apart')
    matrix, flat = blocks.reordered(matrix, order), problem.flat()[order]
    flat /= np.median(flat)
    if not is_like_a_laplacian(matrix, flat):
        raise SolverError('the low modes of this matrix are not smooth')
    metric = None if problem.metric is None else blocks.reordered(problem.metric, order)
    grid = Grid(matrix, metric, flat, stiff_nodes(matrix, flat), like, matrix.nnz)
    grid.exact = blocks.SparseMatrix(matrix, torch.float64, like.device)
    return grid, order


def _rounded(matrix: csr_array, flat: np.ndarray) -> csr_array:
    """Rounds the matrix to float32, without shifting its low eigenvalues.

    A row's entries nearly cancel on a smooth vector, but their rounding errors do not.
    On a regular mesh, all rows even have the same error. So the diagonal makes up for
    its row's error, and is rounded up or down at random, which is right on average.
    """
    arrays = matrix.data.astype(np.float32), matrix.indices, matrix.indptr
    error = csr_array((arrays[0] - matrix.data, *arrays[1:]), matrix.shape) @ flat
    out = csr_array(arrays, matrix.shape)
    diagonal, chance = out.diagonal(), np.random.default_rng(0).random(len(flat))
    out.setdiag(diagonal - error / flat + np.spacing(diagonal) * (chance - 0.5))
    return out


def _factorise(
    matrix: csr_array, metric: Optional[csr_array], max_work: float
) -> SuperLU:
    """Factorises ``A + s B``, where the shift ``s`` makes a Laplacian invertible. It is
    about the lowest eigenvalue above 0 that a surface with this diagonal would have.

    On a matrix as small and irregular as this one, SciPy's SuperLU is five times as
    fast as our own factorisation.
    """
    if metric is None:
        metric = csr_array(scipy.sparse.eye_array(matrix.shape[0]))
    shifted = matrix + metric / (metric.diagonal() / matrix.diagonal()).sum()
    shifted = csr_array(shifted + shifted.T) / 2
    if fill_work(shifted) > max_work:
        raise SolverError('the coarsest grid is too large to factorise')
    try:
        symmetric = {'SymmetricMode': True}
        factors = splu(shifted.tocsc(), 'MMD_AT_PLUS_A', 0, options=symmetric)
    except RuntimeError as error:
        raise SolverError('the coarsest grid is singular') from error
    if not (factors.U.diagonal() > 0).all():
        raise SolverError('the coarsest grid is not positive definite')
    return factors
