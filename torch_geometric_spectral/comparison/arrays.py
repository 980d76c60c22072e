"""Turns features, labels and masks into arrays, from whatever holds them."""

import math
import numbers
from typing import Any

import numpy as np
import scipy.sparse
from torch import Tensor

from ..checks import MAX_ENTRIES


def read_array(name: str, value: Any) -> np.ndarray:
    """Returns a tensor, a list, a sparse matrix or a data frame as a dense array.

    The array has a numeric type if it can. Otherwise it holds objects, each of which is
    a real number, a text, or ``None`` for a missing value.
    """
    if math.prod(shape := getattr(value, 'shape', ())) > MAX_ENTRIES:
        raise ValueError(
            f"'{name}' of shape {list(shape)} is over the limit of {MAX_ENTRIES:,} "
            f'entries. Keep fewer columns, or take a subgraph.'
        )
    if isinstance(value, Tensor):
        # NumPy lacks some of torch's narrow floats.
        narrow = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if narrow else value).to_dense().numpy(force=True)
    elif scipy.sparse.issparse(value):
        value = value.toarray()
    elif np.ma.is_masked(value):
        value = value.tolist()  # This writes None for each masked entry.
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"The rows of '{name}' differ in length. Give each the same columns, such "
            f'as one column of zeros and ones for each label.'
        ) from error
    if array.dtype.kind == 'c':
        raise ValueError(
            f"'{name}' is complex, but the models are real. Give both of its parts as "
            f"columns, with 'torch.view_as_real({name}).flatten(1)'."
        )
    if array.dtype.kind in 'biuf':
        return array
    # The value is read again, since NumPy has spelled out any NaN among texts.
    cells = np.array(value, dtype=object)
    return np.array([_cell(name, c) for c in cells.flat], object).reshape(cells.shape)


def _cell(name: str, value: Any) -> Any:
    """Returns one entry as a number, a text or ``None``."""
    if isinstance(value, (str, bytes)):
        return value or None
    if str(value) in (
        'None',
        'nan',
        '<NA>',
    ):  # The last is the missing value of pandas.
        return None
    if isinstance(value, (numbers.Real, np.bool_)):
        return value
    raise ValueError(
        f"'{name}' holds a value of the type {type(value).__name__}. Give it an array "
        f'with one number, or for a class one name, in each entry.'
    )


def has_text(array: np.ndarray) -> bool:
    return array.dtype == object and any(
        isinstance(cell, (str, bytes)) for cell in array.flat
    )


def as_rows(array: np.ndarray) -> np.ndarray:
    """Returns a matrix with one row for each entry along the first dimension."""
    array = np.atleast_1d(array)
    return array.reshape(len(array), math.prod(array.shape[1:]))
