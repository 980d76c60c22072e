"""Keeps what follows from the modes alone, for as long as they live."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..library import is_eager

T = TypeVar('T')

_results = WeakTensorKeyDictionary()  # By the last tensor, which they must not hold.


def is_fixed(tensors: tuple[Tensor, ...]) -> bool:
    """Whether these hold numbers that no compiler, tracer or gradient follows."""
    return is_eager() and all(
        type(t) is Tensor and not t.requires_grad for t in tensors
    )


def reuse(function: Callable[..., T], tensors: Any, *options: Hashable) -> T:
    """``function(tensors, *options)``, for a tuple of tensors that never change."""
    if not is_fixed(tensors):
        return function(tensors, *options)
    results = _results.setdefault(tensors[-1], {})
    # An entry holds the other tensors, so that no new ones get their ids.
    key = function, options, *map(id, tensors)
    if key not in results:
        with torch.inference_mode(False):
            results[key] = function(tensors, *options), tensors[:-1]
    return results[key][0]
