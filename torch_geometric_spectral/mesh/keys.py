"""Finds equal rows, cells or sides by *keys*: one integer that stands for each.

NumPy sorts integers several times as fast as it finds their order, and many times as
fast as it sorts rows. So these functions only ever sort integers.
"""

from collections.abc import Iterable
from functools import reduce

import numpy as np

from ..inputs.checksum import scramble

# At most two to this power of numbers are sorted at once, which limits the memory.
_PLACE_BITS = 22


def row_hashes(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Returns a hash of each row of numbers, given their columns."""
    # Adding zero turns -0 into 0.
    bits = ((column.astype(np.float64) + 0.0).view(np.int64) for column in columns)
    return np.asarray(reduce(scramble, bits, 0))


def repeats(keys: np.ndarray) -> np.ndarray:
    """Returns the integers that occur more than once, each at least once."""
    keys = np.sort(keys)
    return keys[1:][keys[1:] == keys[:-1]]


def distinct_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As ``np.unique`` with ``return_inverse``, for a vector of int64 that are not
    negative. It overwrites ``keys``, and the inverse is int32 if that suffices.

    Each key takes its own place along through the sort, in its lowest bits. If those
    cannot hold every place, the keys are sorted in several runs, which are then merged.
    """
    bits = min(63 - int(keys.max(initial=0)).bit_length(), _PLACE_BITS)
    inverse = np.empty(len(keys), np.int32 if len(keys) < 2**30 else np.int64)
    runs = [slice(start, start + 2**bits) for start in range(0, len(keys), 2**bits)]
    found = []
    for run in runs:
        own = keys[run]
        own <<= bits
        own |= np.arange(len(own), dtype=np.int32)
        own.sort()
        place = own & (2**bits - 1)
        own >>= bits
        new = _is_new(own)
        inverse[run][place] = new.cumsum(dtype=inverse.dtype) - 1
        found.append(own.compress(new))
    if len(found) == 1:
        return found[0], inverse
    merged = np.concatenate([keys[:0], *found], out=keys[: sum(map(len, found))])
    merged.sort()
    merged = merged[_is_new(merged)]
    for run, own in zip(runs, found):
        inverse[run] = merged.searchsorted(own)[inverse[run]]
    return merged, inverse


def _is_new(ordered: np.ndarray) -> np.ndarray:
    """Returns the mask of the sorted numbers that differ from the one before."""
    new = np.ones(len(ordered), dtype=bool)
    np.not_equal(ordered[1:], ordered[:-1], out=new[1:])
    return new
