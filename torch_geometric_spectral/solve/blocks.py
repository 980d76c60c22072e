"""Allocates and multiplies blocks: tall matrices whose columns are vectors.

The iterative solvers spend most of their time in these products, and their accuracy
depends on how the long sums in them are rounded. Both concerns are handled here.
"""

import warnings
from typing import Any, Optional

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..tracing import sparse_product

HOST = torch.device('cpu')
# The two precisions in which the solvers work, with NumPy's name for each.
NUMPY_TYPE: dict[torch.dtype, Any] = {
    torch.float32: np.float32,
    torch.float64: np.float64,
}
# The fractional parts of this number's multiples spread evenly between 0 and 1.
GOLDEN = 0.6180339887

# Products are quickest when the number of columns is a multiple of this.
LANES = 16
# A dense product takes at most this many rows at a time, which are called a *slab*,
# because the rounding error of a sum grows with its length.
SLAB = 2**16
# A block of fewer than LANES columns takes only this many rows at a time, because BLAS
# adds its terms one by one, which gives larger rounding errors.
_NARROW_SLAB = 2**12


def float32_keeps_digits(device: torch.device) -> bool:
    """Returns whether dense float32 products on ``device`` have their full precision.

    They do not if the user has allowed torch to compute them in TF32 or bfloat16.
    """
    # Most processors ignore torch's precision flags, so only a trial can tell.
    if device.type != 'cuda':
        x = torch.full((64, 64), 1 + 2**-16, dtype=torch.float32, device=HOST)
        return float((x @ x)[0, 0]) > 64
    if hasattr(torch.backends, 'fp32_precision'):  # This exists from torch 2.9 on.
        return torch.backends.cuda.matmul.fp32_precision in ('none', 'ieee')
    return not torch.backends.cuda.matmul.allow_tf32


def empty(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns an uninitialised block, as ``torch.empty`` does.

    On the host NumPy allocates it, because NumPy asks the system for huge pages, which
    make large blocks faster. The block starts at a cache line of 64 bytes.
    """
    if device.type != 'cpu':
        return torch.empty(shape, dtype=dtype, device=device)
    size = shape[0] * shape[1]
    array = np.empty(size + LANES, NUMPY_TYPE[dtype])
    to_cache_line = -array.ctypes.data % 64 // dtype.itemsize
    return torch.from_numpy(array[to_cache_line:][:size].reshape(shape))


def inverse_order(order: np.ndarray) -> np.ndarray:
    """Returns the position of each node in the permutation ``order``."""
    position = np.empty_like(order)
    position[order] = np.arange(len(order), dtype=order.dtype)
    return position


def reordered(
    matrix: scipy.sparse.csr_array, order: np.ndarray
) -> scipy.sparse.csr_array:
    """Returns a symmetric matrix with its rows and columns in the given ``order``.

    Torch needs the entries of each row sorted by column. Reading the rows as columns
    and converting them back sorts them, and does not change a symmetric matrix.
    """
    rows, position = matrix[order], inverse_order(order)
    entries = rows.data, position[rows.indices], rows.indptr
    return scipy.sparse.csc_array(entries, matrix.shape).tocsr()


def gram(x: Tensor, y: Tensor) -> Tensor:
    """Returns ``x' y``, the inner products of all pairs of columns, on the host.

    The rows are multiplied in slabs, and the slabs' results are added in float64.
    """
    slab = _NARROW_SLAB if min(x.size(1), y.size(1)) < LANES else SLAB
    if len(x) <= slab:
        return (x.T @ y).to(HOST, torch.float64)
    parts = [(a.T @ b).double() for a, b in zip(x.split(slab), y.split(slab))]
    return torch.stack(parts).sum(0).to(HOST)


class SparseMatrix:
    """A sparse matrix that picks the quickest way to multiply each block.

    One way is torch's sparse product, which calls Intel's library MKL on the host. The
    other is ``embedding_bag``, whose weighted sums of rows are a sparse product too. It
    is up to three times as fast from 32 columns of float32 on, and twenty times as fast
    if torch was built without MKL.
    """

    def __init__(
        self, matrix: scipy.sparse.csr_array, dtype: torch.dtype, device: torch.device
    ) -> None:
        # torch's sparse tensors need the columns of each row in ascending order.
        matrix = matrix if matrix.has_sorted_indices else matrix.sorted_indices()
        self.arrays, self.tensor = csr_tensors(matrix, dtype, device), None
        self._starts = matrix.indptr
        if device.type != 'cpu' or torch.backends.mkl.is_available():
            with warnings.catch_warnings():
                warnings.filterwarnings('ignore', 'Sparse (CSR|invariant)')
                self.tensor = torch.sparse_csr_tensor(
                    *self.arrays, matrix.shape, device=device, check_invariants=False
                )

    def times(self, x: Tensor, rows: Optional[slice] = None) -> Tensor:
        """Returns ``A x``, or some consecutive ``rows`` of it, without a gradient, for
        a contiguous block ``x``."""
        rowptr, col, value = self.arrays
        if rows is not None:
            entries = slice(*self._starts[[rows.start, rows.stop]])
            rowptr = rowptr[rows.start : rows.stop + 1] - entries.start
            col, value = col[entries], value[entries]
        return sparse_product(x, False, rowptr, col, value)

    def product(self, x: Tensor) -> Tensor:
        """Returns ``A x`` as a new block."""
        out = empty((len(self._starts) - 1, x.size(1)), x.dtype, x.device)
        return self.add_product(x, out.zero_())

    def add_product(self, x: Tensor, out: Tensor, alpha: float = 1.0) -> Tensor:
        """Adds ``alpha A x`` to ``out`` in place, and returns ``out``."""
        wide = x.is_cpu and x.dtype == torch.float32 and x.size(1) >= 2 * LANES
        if wide or self.tensor is None:
            return out.add_(self.times(x), alpha=alpha)
        return torch.addmm(out, self.tensor, x, alpha=alpha, out=out)


def csr_tensors(
    matrix: scipy.sparse.csr_array, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the matrix's row pointers, columns and values as tensors."""
    index = torch.int32 if matrix.nnz < 2**31 else torch.int64
    return (
        torch.from_numpy(matrix.indptr).to(device, index),
        torch.from_numpy(matrix.indices).to(device, index),
        torch.from_numpy(matrix.data).to(device, dtype),
    )
