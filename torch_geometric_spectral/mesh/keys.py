"""Finds equal rows, cells or sides by *keys*: one integer that stands for each.

NumPy sorts integers several times as fast as it finds their order, and many times as
fast as it sorts rows. So these functions only ever sort integers.
"""

from collections.abc import Iterable
from functools import reduce

import numpy as np

from ..inputs.checksum import scramble

_CHUNK = 2**15  # So many keys are packed or unpacked at once, within the cache.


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
    bits = 63 - int(keys.max(initial=1)).bit_length()
    inverse = np.empty(len(keys), np.int32 if len(keys) < 2**30 else np.int64)
    runs = [slice(start, start + 2**bits) for start in range(0, len(keys), 2**bits)]
    found = [_distinct_in_run(keys[run], bits, inverse[run]) for run in runs]
    merged = np.concatenate([keys[:0], *found])
    if len(runs) > 1:
        merged.sort()
        merged = merged[np.append(True, merged[1:] != merged[:-1])]
        for run, own in zip(runs, found):
            position = merged.searchsorted(own).astype(inverse.dtype)
            inverse[run] = position[inverse[run]]
    return merged, inverse


def _distinct_in_run(keys: np.ndarray, bits: int, inverse: np.ndarray) -> np.ndarray:
    """Returns the distinct keys, in the memory of ``keys``, and fills ``inverse``. The
    keys must leave so many ``bits`` unused."""
    starts = range(0, len(keys), _CHUNK)
    for start in starts:
        some = keys[start : start + _CHUNK]
        some <<= bits
        some |= np.arange(start, start + len(some))
    keys.sort()
    count, last = 0, -1
    for start in starts:
        some = keys[start : start + _CHUNK]
        key, place = some >> bits, some & (2**bits - 1)
        is_new = np.diff(key, prepend=last) != 0
        inverse[place] = is_new.cumsum(dtype=inverse.dtype) + (count - 1)
        new = key.compress(is_new)
        keys[count : count + len(new)] = new
        count, last = count + len(new), key[-1]
    return keys[:count]
