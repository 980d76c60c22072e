"""Computes the lowest modes of each component. This is the entry to the eigensolvers.

Each component goes to the dense or the sparse solver, by its size. One mode more than
``k`` is computed, to see whether ``k`` would cut through an eigenspace. Such an
eigenspace is dropped whole, because any part of it would be an arbitrary choice. The
solvers' failures are turned here into errors that tell the user what to do.
"""

import functools
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Optional

import numpy as np
import torch
from tqdm import tqdm

from .blocks import GOLDEN, HOST
from .dense import solve_dense
from .multigrid import multigrid_pays, solve_by_multigrid
from .problem import BandLost, Indefinite, Pairs, Problem, SolverError, Spectrum
from .sparse import SparseSolver
from .threads import blas_threads
from .ties import TIE, whole_eigenspaces

_DENSE_SIZE = 512  # Components of up to this many nodes go to the dense solver.
# So does a larger component, if it has at most this many nodes for each wanted mode.
_DENSE_SHARE = 5
# If the sparse solver fails, the dense one takes over up to this many nodes.
_DENSE_RESCUE_SIZE = 8192
# The dense solver never gets more nodes than this, at which it needs 6 GiB.
_MAX_DENSE_SIZE = 16_384
# A component of more nodes than that may keep at most this many modes.
_MAX_MODES = 4096
# Small matrices of one size are solved in batches of up to this many entries.
_BATCH_ENTRIES = 2**22
_EXACT = 1e-4  # An exact solve has at most this relative error in the eigenvalues.
_SLOW_SIZE = 200_000  # From this many nodes on, a factorisation takes seconds.
_SLOW_DENSE_SIZE = 2500  # From this many nodes on, a dense solve takes seconds.

INDEFINITE = (
    'The matrix is not positive semi-definite: it has a negative eigenvalue. Negate a '
    'Laplacian whose diagonal is negative. Otherwise add a multiple of the mass, which '
    'changes no eigenvector.'
)
# When all solvers have failed, the error ends with advice. The first text is for a
# graph, and the second for a mesh or a user's matrix.
_GRAPH_CURE = (
    'This happens when the weights span too many orders of magnitude. Raise the '
    "lightest, as in 'edge_weight.clamp(min=1e-3 * edge_weight.max())', or widen the "
    'kernel that made them.'
)
_MATRIX_CURE = (
    "A matrix needs a 'k' above its nullity, the number of its zero eigenvalues. If "
    "'k' is above it already, the eigenvalues span too many orders of magnitude for "
    'float64: coarsen the mesh, or remove its smallest elements.'
)


def spectra(
    problems: Sequence[Problem],
    k: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    tol: Optional[float] = None,
    whole: bool = True,
) -> list[Spectrum]:
    """Returns the spectrum of each problem, with at most ``k`` modes.

    Args:
        problems: The components' eigenproblems.
        k: The largest number of modes to keep for each.
        dtype: The precision that the sparse solver aims at and returns. The dense
            solver always returns float64.
        device: Where the sparse solver multiplies, if it is a CUDA device. All results
            are on the host.
        tol: The relative error that the eigenvalues may have, or None for exact modes.
        whole: Whether to drop an eigenspace that ``k`` would cut.
    """
    out = {}
    by_size = defaultdict(list)
    for i, problem in enumerate(problems):
        by_size[problem.size].append(i)
    if k > _MAX_MODES and max(by_size, default=0) > _MAX_DENSE_SIZE:
        raise ValueError(
            f'A component of more than {_MAX_DENSE_SIZE:,} nodes can keep at most '
            f'{_MAX_MODES:,} modes, but k={k} was asked of one with {max(by_size):,}. '
            f"Lower 'k', and leave the higher frequencies to a local term."
        )

    with _progress(sum(problem.size for problem in problems), k) as advance:
        done = 0
        for n, members in by_size.items():
            step = max(1, _BATCH_ENTRIES // n**2) if _is_dense(n, k) else 1
            for first in range(0, len(members), step):
                batch = members[first : first + step]
                report = functools.partial(advance, done, n)
                pairs = _solve(
                    [problems[i] for i in batch], k, dtype, device, tol, report
                )
                for i, (values, vectors) in zip(batch, pairs):
                    out[i] = _spectrum(problems[i], values, vectors, k, whole)
                done += n * len(batch)
                advance(done, 0, 0)
    return [out[i] for i in range(len(problems))]


def _is_dense(size: int, k: int) -> bool:
    """Returns whether the dense solver is the first choice for ``size`` nodes."""
    return size <= min(max(_DENSE_SIZE, _DENSE_SHARE * (k + 1)), _MAX_DENSE_SIZE)


def _solve(
    problems: list[Problem],
    k: int,
    dtype: torch.dtype,
    device: torch.device,
    tol: Optional[float],
    report: Callable[[float], None],
) -> list[Pairs]:
    """Returns the lowest ``k + 1`` eigenpairs of each problem.

    ``problems`` is either one large problem, or several small ones of one size.
    ``report`` is called with the share of the work that is done.
    """
    n = problems[0].size
    try:
        if not _is_dense(n, k):
            # Only CUDA is used beside the host. Other devices, such as Apple's MPS, may
            # have neither float64 nor sparse products.
            device = device if device.type == 'cuda' else HOST
            try:
                with torch.autocast(device.type, enabled=False), blas_threads(1):
                    return [
                        _solve_large(problems[0], k + 1, dtype, device, tol, report)
                    ]
            except SolverError:
                if n > _DENSE_RESCUE_SIZE:
                    raise
        return solve_dense(problems, k + 1)
    except Indefinite:
        raise ValueError(INDEFINITE) from None
    except SolverError as error:
        lost = f'its lowest {k + 1} eigenvalues are all zero, up to rounding'
        cure = _GRAPH_CURE if problems[0].mass is None else _MATRIX_CURE
        raise RuntimeError(
            f'No eigensolver reached the promised accuracy on a component of {n} '
            f'nodes: {lost if isinstance(error, BandLost) else error}. {cure}'
        ) from error


def _solve_large(
    problem: Problem,
    num: int,
    dtype: torch.dtype,
    device: torch.device,
    tol: Optional[float],
    report: Callable[[float], None],
) -> Pairs:
    """Solves by multigrid where that should be faster, and by the Lanczos iteration
    elsewhere, or if multigrid gives up."""
    if tol is not None and tol <= _EXACT:
        # An exact solve keeps this tolerance, and in float64 any smaller one too.
        dtype, tol = dtype if tol == _EXACT else torch.float64, None
    if multigrid_pays(problem, num, tol):
        with suppress(SolverError):
            return solve_by_multigrid(problem, num, dtype, device, tol, report)
    return SparseSolver(problem, num, device).solve(dtype, report)


def _spectrum(
    problem: Problem, values: np.ndarray, vectors: np.ndarray, k: int, whole: bool
) -> Spectrum:
    """Turns a solver's pairs into the result: it restores the problem's scale, drops
    the eigenspace that ``k`` would cut, and fixes each vector's sign."""
    values = values * problem.unit
    if problem.null is not None:
        # The null vector's eigenvalue is zero however the weights are rounded, so a
        # clearly negative eigenvalue shows an indefinite matrix. Only problems with a
        # mass are tested, because a graph's Laplacian cannot be indefinite.
        if values[0] < -TIE * abs(values[-1]) and problem.mass is not None:
            raise ValueError(INDEFINITE)
        values = values.clip(min=0)
        values[0] = 0
    count, cutoff = len(values), 0.0
    if count > k:
        count = int(whole_eigenspaces(values, k)) if whole else k
        # The null vector is always kept, even if the next eigenvalue ties with it.
        count = max(count, problem.null is not None)
        cutoff = float(values[count])
    vectors = vectors[:, :count]
    # An eigenvector's sign is arbitrary. Making a fixed weighted sum of its entries
    # positive gives the same sign whichever solver found it.
    side = np.einsum('n,nk->k', _probe(len(vectors), vectors.dtype), vectors)
    vectors *= np.copysign(1, side)
    if problem.mass is not None:
        vectors /= np.sqrt(problem.mass).astype(vectors.dtype)[:, None]
    return Spectrum(values[:count], vectors, cutoff)


def _probe(size: int, dtype: np.dtype) -> np.ndarray:
    """Returns positive weights for the nodes. They are irregular, so that no symmetry
    of the graph makes an eigenvector's weighted sum zero."""
    turns = np.arange(1, size + 1) ** 2 * GOLDEN
    return (turns - np.floor(turns)).astype(dtype, copy=False)


@contextmanager
def _progress(total: int, k: int) -> Iterator[Callable[[int, int, float], None]]:
    """Shows a progress bar over ``total`` nodes, if the standard error is a terminal.

    It yields ``advance(done, size, fraction)``, which moves the bar. ``done`` counts
    the nodes of the finished components. The component that is being solved has
    ``size`` nodes, and ``fraction`` of its work is done.
    """
    if total <= _DENSE_SIZE or not (sys.stderr and sys.stderr.isatty()):
        yield lambda done, size, fraction: None
        return
    # The bar normally appears at the first report after two seconds. A factorisation or
    # a dense solve makes no reports, so the bar appears at once if those may be long.
    long = total > _SLOW_SIZE or min(total, _DENSE_SHARE * k) > _SLOW_DENSE_SIZE
    # This subclass has its own lock, and no monitor thread. A process that is forked
    # meanwhile therefore cannot inherit tqdm's shared lock while it is held, and hang.
    bar_type = type('Bar', (tqdm,), {'_lock': threading.RLock(), 'monitor_interval': 0})
    with bar_type(
        total=total,
        desc='Eigenbasis',
        delay=0 if long else 2,
        leave=False,
        miniters=0,
        bar_format='{l_bar}{bar}| {elapsed}',
    ) as bar:

        def advance(done: int, size: int, fraction: float) -> None:
            bar.update(max(0, done + int(size * fraction) - bar.n))

        yield advance
