"""Reads the user's training, validation and test sets, and draws the missing ones."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Optional

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from .arrays import as_rows, read_array

# The training, validation and test set, each as booleans [rows, splits], or as None if
# it is to be drawn.
Masks = list[Optional[Tensor]]
Sets = list[tuple[str, Any]]  # The name and the value of each, as the user gave them.
MASKS = 'train_mask', 'val_mask', 'test_mask'  # These are PyG's names for the sets.
_SHARES = 3, 1, 1  # Drawn sets have their sizes in this proportion.
# Data sets begin the names of the three sets with these words.
_PREFIXES = ['train'], ['val', 'valid', 'validation'], ['test']
_ENDINGS = 'mask', 'masks', 'idx', 'index', 'indices'
_ATTRIBUTES = [[f'{p}_{end}' for end in _ENDINGS for p in ps] for ps in _PREFIXES]
# If the rows in no mask number at most this share of the training set, they are only
# left over from rounding, and are too few to fill a missing set.
_FEW = 0.05


class Split(NamedTuple):
    """The members of the three sets, as ids of nodes or of graphs."""

    train: Tensor
    validation: Tensor
    test: Tensor


def find_sets(holder: Any) -> Sets:
    """Returns the name and the value of each of the three sets, from the attributes of
    a graph or a data set. A missing set has the value ``None``."""
    found = []
    for mask, names in zip(MASKS, _ATTRIBUTES):
        present = (name for name in names if getattr(holder, name, None) is not None)
        name = next(present, mask)
        found.append((name, getattr(holder, name, None)))
    return found


def name_sets(argument: str, sets: Any) -> Sets:
    """As :func:`find_sets`, for a dictionary of the sets, or a list of them. A list of
    two holds the training and the test set."""
    if isinstance(sets, (list, tuple)) and len(sets) in (2, 3):
        sets = dict(zip(MASKS if len(sets) == 3 else MASKS[::2], sets))
    if not isinstance(sets, Mapping):
        raise ValueError(
            f"'{argument}' must list a training, a validation and a test set, or the "
            f"first and the last, or name them 'train', 'val' and 'test' in a "
            f'dictionary.'
        )
    names = [
        next((name for name in (*prefixes, *attributes) if name in sets), prefixes[0])
        for prefixes, attributes in zip(_PREFIXES, _ATTRIBUTES)
    ]
    if not sets or sets.keys() - names:
        raise ValueError(
            f"'{argument}' has the keys {[*sets]}. Keep one each of 'train', 'val' and "
            f"'test'."
        )
    return [(name, sets.get(name)) for name in names]


def name_folds(split: Any) -> list[Sets]:
    """Returns the sets of one split, or of a list of dictionaries with a split each."""
    listed = isinstance(split, (list, tuple)) and len(split) > 0
    several = listed and isinstance(split[0], Mapping)
    return [name_sets('split', fold) for fold in (split if several else [split])]


def read_folds(folds: list[Sets], lengths: list[int]) -> Masks:
    """Returns masks with the columns of all folds. :func:`read_mask` explains
    ``lengths``."""
    masks: Masks = []
    for found in zip(*folds):
        columns = [
            read_mask(name, value, lengths)
            for name, value in found
            if value is not None
        ]
        if 0 < len(columns) < len(folds):
            raise ValueError("Give every dictionary in 'split' the same keys.")
        masks.append(torch.cat(columns, dim=1) if columns else None)
    if len({len(mask) for mask in masks if mask is not None}) > 1:
        raise ValueError(
            "Some sets of 'split' hold graphs, and others nodes. Give masks over the "
            'nodes for all of them, or for none.'
        )
    return masks


def read_mask(name: str, value: Any, lengths: list[int]) -> Tensor:
    """Returns ``[n, splits]`` booleans, from a mask whose length ``n`` is one of
    ``lengths``, or from ids below the first of them."""
    if isinstance(value, Subset):  # 'random_split' has cut a range or a list of ids.
        value = [value[i] for i in range(len(value))]
    mask = np.atleast_1d(read_array(name, value))
    if mask.ndim <= 2 and ((mask == 0) | (mask == 1)).all():
        for rows in mask, mask.T:
            if len(rows) in lengths:
                return torch.from_numpy(as_rows(rows) == 1)
    n = lengths[0]
    ids = mask.ndim == 1 and (mask.dtype.kind in 'iu' or not len(mask))
    if ids and ((mask >= 0) & (mask < n)).all():
        return torch.from_numpy(np.isin(np.arange(n), mask)[:, None])
    raise ValueError(
        f"'{name}' must be a boolean mask of shape [{n}] or [{n}, splits], or a list "
        f'of ids below {n} (got {mask.dtype} of shape {list(mask.shape)}).'
    )


def draw_split(masks: Masks, labelled: Tensor, classes: Tensor, seed: int) -> Split:
    """Returns the three sets, of which those without a mask are drawn at random.

    A *row* is a node or a graph. The labelled rows that are in no mask are dealt to the
    missing sets class by class, in the proportions of ``_SHARES``. If there are hardly
    any such rows, the training set is dissolved, and is dealt again with them.
    """
    given = {
        i: mask[:, seed % mask.size(1)] & labelled
        for i, mask in enumerate(masks)
        if mask is not None
    }
    uses = sum(given.values(), torch.zeros(len(labelled)))
    if (uses > 1).any():
        raise ValueError(
            f'{int((uses > 1).sum())} nodes or graphs are in more than one of the '
            f'training, validation and test sets, which would leak labels. Remove them '
            f'from all sets but one.'
        )
    free = labelled & (uses == 0)
    if len(given) < len(masks) and 0 in given and free.sum() <= _FEW * given[0].sum():
        free |= given.pop(0)
    sets = {i: mask.nonzero()[:, 0] for i, mask in given.items()}
    if missing := [i for i in range(len(masks)) if i not in given]:
        # The rows are shuffled, sorted by class, and dealt out in turns like cards.
        rows = free.nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows))]
        rows = rows[classes[rows].argsort(stable=True)]
        turns = torch.tensor([i for i in missing for _ in range(_SHARES[i])])
        turn = turns[torch.arange(len(rows)) % len(turns)]
        sets |= {i: rows[turn == i] for i in missing}
    split = Split(sets[0], sets[1], sets[2])
    if min(sizes := [len(ids) for ids in split]) == 0:
        raise ValueError(
            f'The training, validation and test sets have {sizes} labelled members, '
            f'and each needs one. Give more labels, or delete an empty mask.'
        )
    return split


def describe(masks: Masks) -> str:
    """Returns the sentence that tells where the three sets came from."""
    names = 'training', 'validation', 'test'
    drawn = [name for name, mask in zip(names, masks) if mask is None]
    if len(drawn) == len(names):
        return 'Each seed drew its own split.'
    rest = f', and each seed drew its {" and ".join(drawn)} data' if drawn else ''
    return f'The given split was used{rest}.'
