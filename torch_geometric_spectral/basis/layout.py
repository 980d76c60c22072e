"""Plans the two Fourier transforms, so that a few products serve a whole batch.

Each component has its own modes, so the eigenvectors form a block-diagonal matrix, and
a loop over its blocks would be slow. The *main* component, if one has more than half of
the nodes, takes one matrix product with the stored vectors as they stand. The others go
into *buckets* of similar size, are padded to the largest in their bucket, and take one
batched product for each bucket. On the CPU, a batch of small components can also take
one sparse product (see ``sparse.py``).
"""

from typing import NamedTuple, Optional

import numpy as np
import torch
from torch import Tensor

from ..devices import from_host
from ..filters import Modes
from ..solve.ties import eigenspace_ordinals, whole_eigenspaces
from .stored import StoredBasis

# Two buckets are merged if that adds at most this many entries of padding, since those
# cost less time than a further product.
_CHEAP_PADDING = 2**13
# A sparse product pays if a typical node's block has at most this many entries. The
# second number limits the entries of all blocks together, since the cache keeps copies.
_SMALL_BLOCK, _MAX_SPARSE_ENTRIES = 2**13, 2**22


class Layout(NamedTuple):
    """Which modes a layer uses, and where each node and mode goes in the products.

    It does not depend on the entries of the vectors, and it is small. So the cache
    keeps it, while each call reads the vectors afresh from where they are stored.
    """

    modes: Modes
    main_modes: int  # The main component's number of modes, or 0 if there is none.
    other_modes: int  # The most modes that any other component has.
    source: Tensor  # For each padded row of the buckets, the node that it reads.
    target: Tensor  # [2, n]: each node outside the main component, and its padded row.
    # [S]: each mode's column, counted through the main component and then the buckets.
    places: Tensor
    shapes: list[list[int]]  # Each bucket's number of components, of rows and of modes.
    # [2, N]: the first slot of each node's component, and its number of slots. It is
    # None unless a sparse product pays.
    slots: Optional[np.ndarray]


def make_layout(stored: StoredBasis, k: int, device: torch.device) -> Layout:
    """Plans the products with the ``k`` lowest modes of each component."""
    count, modes = _lowest_modes(stored, k, device)
    component = stored.component_ids()
    size = np.bincount(component, minlength=len(count))
    is_main = (2 * size > len(component)) & (count > 0)
    (small,) = np.nonzero(~is_main)
    small = small[size[small].argsort(kind='stable')]
    shapes = _buckets(size[small], count[small])
    buckets = np.array(shapes, dtype=np.int64).reshape(-1, 3)
    rows, columns = np.repeat(buckets[:, 1:], buckets[:, 0], axis=0).T
    main_modes, other_modes = int(count[is_main].sum()), int(columns.max(initial=0))

    # The padded components stand one after another, bucket by bucket. We find each
    # one's first row and first mode, and from those the padded row of each node.
    first_row, first_mode = np.zeros((2, len(size)), dtype=np.int64)
    first_row[small], first_mode[small] = starts(rows), main_modes + starts(columns)
    nodes = np.flatnonzero(~is_main[component])
    order, row = component[nodes].argsort(kind='stable'), np.empty_like(nodes)
    row[order] = runs(first_row, size * ~is_main)
    source = np.zeros(rows.sum(), dtype=np.int64)  # The padding reads node 0.
    source[row] = nodes

    arrays = source, np.stack([nodes, row]), runs(first_mode, count)
    source_, target, places = (from_host(array, device) for array in arrays)

    slots, block = None, size * count
    if device.type == 'cpu' and main_modes == 0:
        is_small = block @ size <= _SMALL_BLOCK * len(component)
        if is_small and 0 < block.sum() <= _MAX_SPARSE_ENTRIES:
            slots = np.stack([starts(count), count]).astype(np.int32).take(component, 1)
    return Layout(
        modes, main_modes, other_modes, source_, target, places, shapes, slots
    )


def _lowest_modes(
    stored: StoredBasis, k: int, device: torch.device
) -> tuple[np.ndarray, Modes]:
    """Returns how many modes each component keeps, and these modes. If the basis holds
    more than ``k``, it keeps those that the solver would have stored for this ``k``."""
    values, count, cutoff = (
        t.numpy(force=True) for t in (stored.values, stored.count, stored.cutoff)
    )
    (cut,) = np.nonzero(count > k)
    if len(cut) > 0:  # An eigenspace that k would split is dropped as a whole.
        count, cutoff = count.copy(), cutoff.copy()
        count[cut] = whole_eigenspaces(values[cut], k)
        cutoff[cut] = values[cut, count[cut]]

    # This is each kept mode's position in the flattened table [components, k].
    slot = runs(np.arange(len(count)) * k, count)
    owner, column = np.divmod(slot, k)
    value = values[owner, column]
    band_top = np.maximum(cutoff[owner], values[owner, count[owner] - 1])
    ordinal = eigenspace_ordinals(value, column, band_top)
    arrays = value, band_top, cutoff[owner] > 0, ordinal, slot
    return count, Modes(*(from_host(array, device) for array in arrays))


def starts(sizes: np.ndarray) -> np.ndarray:
    """Returns the starts of ranges of these sizes that stand one after another."""
    return sizes.cumsum() - sizes


def runs(first: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Joins the ranges that start at ``first[i]`` and have ``sizes[i]`` entries."""
    return np.repeat(first - starts(sizes), sizes) + np.arange(sizes.sum())


def _buckets(size: np.ndarray, count: np.ndarray) -> list[list[int]]:
    """Takes the ascending sizes of components, and their numbers of modes. Returns the
    number of components, of rows and of modes of each bucket.

    The components are first grouped so that sizes in a group differ by at most a factor
    of √2. From the largest down, a group then joins the bucket of the next larger
    components if the padding is cheap.
    """
    if len(size) == 0:
        return []
    (first,) = np.nonzero(np.diff(np.ceil(2 * np.log2(size.clip(min=1))), prepend=-1))
    largest = (np.maximum.reduceat(a, first) for a in (size, count))
    groups = np.stack([np.diff(first, append=len(size)), *largest], axis=1).tolist()
    buckets = [groups.pop()]
    for components, rows, modes in reversed(groups):
        above, tall, wide = buckets[-1]
        padding = components * (tall * wide - rows * modes)
        if modes <= wide and padding <= _CHEAP_PADDING:
            buckets[-1][0] = above + components
        else:
            buckets.append([components, rows, modes])
    return buckets[::-1]
