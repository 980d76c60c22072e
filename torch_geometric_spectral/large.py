"""Large tensors on the host, whose memory can cost more than their arithmetic.

torch takes each from the system anew, in small pages, and the first write to those can
take as long as a matrix product. So results go into large pages, which NumPy asks for,
and intermediates are made a slab of rows at a time.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

LARGE = 2**25  # In bytes. The allocator reuses smaller blocks.
_SLAB_BYTES = 2**21  # So much of an intermediate is still in the cache when it is used.
_CACHE_LINE = 64


def is_large(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> bool:
    return device.type == 'cpu' and math.prod(shape) * dtype.itemsize >= LARGE


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if not is_large(shape, dtype, device):
        return torch.empty(shape, dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    array = np.empty(size + _CACHE_LINE, np.uint8)
    aligned = array[-array.ctypes.data % _CACHE_LINE :][:size]
    return torch.from_numpy(aligned).view(dtype).view(shape).detach()


def empty_like(tensor: Tensor) -> Tensor:
    """Contiguous, whatever the tensor's strides."""
    return empty(tensor.shape, tensor.dtype, tensor.device)


def slab_rows(x: Tensor) -> int:
    """How many rows of ``x`` to work on at a time."""
    return max(1, _SLAB_BYTES * len(x) // max(1, x.nbytes) if x.is_cpu else len(x))


def column_dots(a: Tensor, b: Tensor) -> Tensor:
    """``(a * b).sum(0)``."""
    step = slab_rows(a)
    parts = [(x * y).sum(0) for x, y in zip(a.split(step), b.split(step))]
    return torch.stack(parts).sum(0)
