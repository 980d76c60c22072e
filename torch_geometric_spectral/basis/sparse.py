"""The eigenvectors of a batch of small graphs, as a sparse matrix on the CPU.

On small components, the buckets of ``layout.py`` spend most of their time on padding
and on moving rows. A sparse product does neither, and takes about half as long. Its
matrix has to be built for each batch, so the layers share it through the memory cache.
"""

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from ..solve.blocks import csr_tensors
from ..tracing import LinearMap, as_constant, is_eager, sparse_product, varies
from .cache import basis_cache, digest

# On signals with fewer channels than this, the buckets are as fast.
_MIN_CHANNELS = 32


class SparseModes:
    """Stands in for the ``BlockMatrix`` of the vectors. ``slots`` is that of the
    ``Layout``, and ``num_slots`` counts the modes of all components."""

    def __init__(self, vectors: Tensor, slots: np.ndarray, num_slots: int) -> None:
        self.vectors, self.slots, self.num_slots = vectors, slots, num_slots
        self._matrices: list[Tensor] = []

    def suits(self, x: Tensor) -> bool:
        """Whether to multiply this signal ``[N, F]``, or these coefficients."""
        if not is_eager() or x.dtype != torch.float32 or varies(self.vectors):
            return False
        return x.size(1) >= _MIN_CHANNELS

    def multiply(self, x: Tensor, transposed: bool) -> Tensor:
        if not self._matrices:
            self._matrices = as_constant(self._find_matrices, self.vectors)
        return LinearMap.apply(x, sparse_product, transposed, *self._matrices)

    def _find_matrices(self, vectors: Tensor) -> list[Tensor]:
        # An entry takes four times the memory of the vectors. So we keep only enough
        # for the levels of one batch's hierarchy, even if a batch comes back.
        key = digest(vectors, torch.from_numpy(self.slots)), self.num_slots
        return basis_cache.remember('sparse', key, lambda: self._build(vectors), keep=4)

    def _build(self, vectors: Tensor) -> list[Tensor]:
        """Returns the CSR tensors of the matrix, and then those of its transpose."""
        # A node's row holds the first 'count' entries of its stored vector, in the
        # columns of its component's slots.
        first, count = self.slots
        width = count.max()
        is_kept = np.tri(width + 1, width, -1, dtype=bool).take(count, 0)
        entries = vectors.numpy(force=True)[:, :width][is_kept]
        rowptr = np.append(0, count).cumsum(dtype=np.int32)
        columns = np.repeat(first - rowptr[:-1], count)
        columns += np.arange(len(columns), dtype=np.int32)
        shape = len(count), self.num_slots
        matrix = scipy.sparse.csr_array((entries, columns, rowptr), shape)
        pair = matrix, matrix.T.tocsr()
        return [t for m in pair for t in csr_tensors(m, torch.float32, vectors.device)]
