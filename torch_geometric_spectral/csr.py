"""Products of a sparse matrix with wide blocks, as weighted bags of rows.

From 32 columns on, a bag is up to three times as fast as MKL's sparse product. Unlike
torch's sparse tensors, it is fast without MKL too.
"""

from collections.abc import Iterator
from typing import NamedTuple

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


def rows(matrix: CSR, start: int, stop: int) -> CSR:
    rowptr = matrix.rowptr[start : stop + 1]
    entries = slice(int(rowptr[0]), int(rowptr[-1]))
    return CSR(rowptr - entries.start, matrix.col[entries], matrix.value[entries])


def product(matrix: CSR, x: Tensor) -> Tensor:
    """``A x``, for a contiguous ``x`` of two dimensions. It has no gradient."""
    shape = len(matrix.rowptr) - 1, x.size(1)
    if not x.is_cpu or shape[0] * shape[1] * x.itemsize < large.LARGE:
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


def _slabs(matrix: CSR, x: Tensor, out: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each slab of ``out``, with that slab of ``A x``."""
    step = large.slab_rows(out)
    if step >= len(out):
        yield out, _bag(matrix, x)
        return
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
