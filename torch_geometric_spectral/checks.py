"""Checks of options, and the limits beyond which a call is refused at once."""

import contextlib
import math
import numbers
import operator
from typing import Any, Optional

import torch

MAX_NODES = 250_000_000
MAX_ENTRIES = 10**9  # The limit on the numbers in a basis, a parameter or a result.
# Options that enter float32 arithmetic must lie in this range.
SMALLEST_OPTION, LARGEST_OPTION = 1e-30, 1e30

_STRAY_ID = 'If a stray node id made the graph this large, number the nodes from 0.'


def positive_int(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """Returns the option ``name`` as an ``int`` from ``least`` to ``most``, or refuses
    it. The integers of NumPy and torch are accepted too."""
    number = None
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            number = operator.index(value)
    if number is None:
        raise ValueError(f"'{name}' must be an integer (got {value!r}).")
    if number < least:
        raise ValueError(f"'{name}' must be at least {least} (got {number}).")
    if number > most:
        raise ValueError(f"{number:,} is over the limit of {most:,}. Lower '{name}'.")
    return number


def check_normalization(normalization: Optional[str]) -> Optional[str]:
    if normalization not in (None, 'sym'):
        raise ValueError(
            f"'normalization' must be 'sym' or None (got {normalization!r}): only "
            f'a symmetric Laplacian has an orthonormal eigenbasis.'
        )
    return normalization


def check_lambda_max(lambda_max: Any) -> Optional[float]:
    if lambda_max is None:
        return None
    if not (
        isinstance(lambda_max, numbers.Real)
        and SMALLEST_OPTION <= float(lambda_max) <= LARGEST_OPTION
    ):
        raise ValueError(
            f"'lambda_max' must be a positive number from {SMALLEST_OPTION:g} to "
            f'{LARGEST_OPTION:g}, or None (got {lambda_max!r}).'
        )
    return float(lambda_max)


def check_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in (torch.float32, torch.float64):
        raise ValueError(
            f"'dtype' must be torch.float32 or torch.float64 (got {dtype!r})."
        )
    return dtype


def check_tol(tol: Any) -> Optional[float]:
    if tol is None:
        return None
    if not (isinstance(tol, numbers.Real) and 1e-6 <= float(tol) <= 0.5):
        raise ValueError(
            f"'tol' must be a number from 1e-6 to 0.5, or None for exact modes (got "
            f"{tol!r:.40}). It is the eigenvalues' relative error, so 2% is tol=0.02."
        )
    return float(tol)


def check_num_nodes(num_nodes: int) -> None:
    if num_nodes > MAX_NODES:
        raise ValueError(
            f'A graph of {num_nodes:,} nodes is over the limit of {MAX_NODES:,}. '
            f'Split it. {_STRAY_ID}'
        )


def check_basis_size(num_nodes: int, k: int) -> None:
    if num_nodes * k > MAX_ENTRIES:
        raise ValueError(
            f'A basis of {num_nodes:,} nodes by k={k:,} is over the limit of '
            f"{MAX_ENTRIES:,} entries. Lower 'k', or split the graph. {_STRAY_ID}"
        )
    check_num_nodes(num_nodes)


def check_parameter_size(entries: int, cure: str) -> None:
    if entries >= MAX_ENTRIES:
        raise ValueError(
            f'The layer would have a parameter of {entries:,} entries, and the limit '
            f'is below {MAX_ENTRIES:,}. Lower {cure}.'
        )
