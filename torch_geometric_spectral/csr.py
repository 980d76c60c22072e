"""Products of a sparse matrix with wide blocks, as weighted bags of rows.

From 32 columns on, a bag is up to three times as fast as MKL's sparse product. Unlike
torch's sparse tensors, it is fast without MKL too.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from . import large


class CSR(NamedTuple):
    rowptr: Tensor
    col: Tensor
    value: Tensor


def from_scipy(
    matrix: scipy.sparse.csr_array, dtype: torch.dtype, device: torch.device
) -> CSR:
    index = torch.int32 if matrix.nnz < 2**31 else torch.int64
    return CSR(
        torch.from_numpy(matrix.indptr).to(device, index),
        torch.from_numpy(matrix.indices).to(device, index),
        torch.from_numpy(matrix.data).to(device, dtype),
    )


def with_transpose(
    matrix: scipy.sparse.csr_array, dtype: torch.dtype, device: torch.device
) -> tuple[CSR, CSR]:
    """What :class:`Product` takes."""
    transposed = matrix.T.tocsr()
    return from_scipy(matrix, dtype, device), from_scipy(transposed, dtype, device)


def rows(matrix: CSR, start: int, stop: int) -> CSR:
    rowptr = matrix.rowptr[start : stop + 1]
    entries = slice(int(rowptr[0]), int(rowptr[-1]))
    return CSR(rowptr - entries.start, matrix.col[entries], matrix.value[entries])


def product(matrix: CSR, x: Tensor) -> Tensor:
    """``A x``, for a contiguous ``x`` of two dimensions. It has no gradient."""
    shape = len(matrix.rowptr) - 1, x.size(1)
    if not large.is_large(shape, x.dtype, x.device):
        return _bag(matrix, x)
    out = large.empty(shape, x.dtype, x.device)
    for slab, part in _slabs(matrix, x, out):
        slab.copy_(part)
    return out


def add_product(matrix: CSR, x: Tensor, out: Tensor, alpha: float = 1.0) -> Tensor:
    """``out += alpha A x``."""
    for slab, part in _slabs(matrix, x, out):
        slab.add_(part, alpha=alpha)
    return out


class Product(torch.autograd.Function):
    """``A x`` for ``[N, ...]``, with its gradient to ``x``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: CSR, transposed: CSR) -> Tensor:
        ctx.backwards = transposed, matrix
        out = product(matrix, x.to(matrix.value.dtype).flatten(1).contiguous())
        # Autograd forbids writing to a view that a function returns.
        return out.view(len(out), *x.shape[1:]).to(x.dtype).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return Product.apply(grad, *ctx.backwards), None, None


def _slabs(matrix: CSR, x: Tensor, out: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each slab of ``out``, with that slab of ``A x``."""
    if not large.is_large(out.shape, out.dtype, out.device):
        yield out, _bag(matrix, x)
        return
    step = large.slab_rows(out)
    for start in range(0, len(out), step):
        yield out[start : start + step], _bag(rows(matrix, start, start + step), x)


def _bag(matrix: CSR, x: Tensor) -> Tensor:
    if x.numel() == 0:
        return x.new_zeros(len(matrix.rowptr) - 1, x.size(1))
    return F.embedding_bag(
        matrix.col,
        x.detach(),
        matrix.rowptr,
        mode='sum',
        per_sample_weights=matrix.value,
        include_last_offset=True,
    )
