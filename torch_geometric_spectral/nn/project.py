"""Multiplies node features by a layer's matrix, with a fast path for sparse ones."""

import scipy.sparse
import torch
from torch import Tensor

from ..solve.blocks import csr_tensors
from ..tracing import LinearMap, in_func_transform, is_eager, matmul, sparse_product


def project(x: Tensor, matrix: Tensor) -> Tensor:
    """Returns ``x @ matrix``, at the matrix's precision even under autocast."""
    x = x.to(matrix.dtype)
    if x.layout != torch.strided and is_eager() and _is_plain_csr(x):
        return _project_csr(x, matrix)
    return matmul(x, matrix)


@torch.jit.unused
def _is_plain_csr(x: Tensor) -> bool:
    """Whether ``x`` is a constant CSR matrix that SciPy can read."""
    is_matrix = x.layout == torch.sparse_csr and x.dim() == 2 and x.dtype.itemsize >= 4
    return is_matrix and x.is_cpu and not (x.requires_grad or in_func_transform())


@torch.jit.unused
def _project_csr(x: Tensor, matrix: Tensor) -> Tensor:
    """Returns ``x @ matrix``, with a faster backward pass than torch's own.

    That pass needs the transpose of ``x``. torch finds it by sorting the entries, which
    takes longer than both products together, while SciPy takes linear time.
    """
    shape = x.shape

    def times(rows: Tensor, transposed: bool, *csr: Tensor) -> Tensor:
        if transposed:
            rowptr, col, value = (t.numpy() for t in csr)
            transpose = scipy.sparse.csr_array((value, col, rowptr), shape).T.tocsr()
            csr = csr_tensors(transpose, rows.dtype, rows.device)
        return sparse_product(rows, False, *csr)

    csr = x.crow_indices(), x.col_indices(), x.values()
    return LinearMap.apply(matrix, times, False, *csr)
