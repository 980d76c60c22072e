"""Lets layers use a basis that carries its derivative by the shape's positions.

A change of the shape turns the diagonal matrix ``Λ`` of the eigenvalues into ``Λ + E``,
where ``E_ij = v_i' (dL - λ dM) v_j``. Between distinct eigenvalues, ``E_ij`` makes the
eigenvectors turn, and their derivative accounts for it. Within an eigenspace it does
not, and yet it changes a filter ``V g(Λ) V'`` by ``g'(λ) V E V'``. So the derivatives
of the vectors and the values alone would leave a part out.

**How the basis holds E.** PyG batches only dictionaries with equal keys, so ``E`` gets
no key. ``edge_grad/shape.py`` puts it into two derivatives that nothing else needs:

- No result depends on how the vectors turn within an eigenspace. So for ``i < j``,
  ``v_j`` turns towards ``v_i`` by ``E_ij / λ``.
- The first column of ``distances`` changes by the signal whose Fourier coefficients are
  ``E_jj / λ``. The key ``values`` changes by ``E_jj`` too. But code that reads it there
  knows nothing of ties, and the backward pass can thus tell when to refuse that code.

**How a layer gets E.** An eigenspace of ``m`` modes gets ``m²`` slots, with the vectors

    v_i / √m,    (v_i + v_j) / √(2m),    (v_i - v_j) / √(2m),    for all i < j.

These form a *tight frame*: their outer products sum to ``V V'``, so every filter gives
the same result with them. Their eigenvalues change by ``m E_ii``, ``m E_ij`` and
``-m E_ij``, and with these factors the outer products sum to ``V E V'``. So autograd
finds the whole derivative of any response that treats each slot by itself.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..checks import check_basis_size
from ..devices import from_host
from ..filters import Modes
from ..solve.blocks import float32_keeps_digits
from ..solve.ties import TIE
from ..tracing import to_numpy, varies
from .layout import Layout, make_layout, runs, starts
from .stored import BasisDict, StoredBasis


def follows_positions(stored: StoredBasis) -> bool:
    """Whether the basis carries a derivative by the positions of its shape."""
    return varies(stored.distances)


def check_constant_values(stored: StoredBasis) -> None:
    """Refuses eigenvalues that vary, in a basis that does not follow the positions."""
    if not varies(stored.values, stored.cutoff):
        return
    if stored.gradients is not None:
        raise ValueError(
            'The eigenvalues require grad, but only the whole basis that '
            "'AddMeshEigenbasis' stored has a derivative by the shape. A view of some "
            'nodes has none. Use that whole basis, and select nodes from the output.'
        )
    raise ValueError(
        "A basis's eigenvalues get no derivative, and 'vmap' cannot map over them. "
        "Detach them. To learn the graph, pass an 'edge_weight' that requires grad."
    )


def tied_groups(values: np.ndarray) -> np.ndarray:
    """Returns, for each eigenvalue, the column of the first one that is tied with it.

    Across a gap, the derivative divides rounding errors by that gap, and multiplies
    them by about the eigenvalue. So unlike in ``solve/ties.py``, the tolerance is a
    share of the eigenvalue itself. A zero is never tied.
    """
    values = values.astype(np.float64)
    gaps = np.diff(values, prepend=-np.inf)
    opens = (np.abs(gaps) > TIE * values) | (values == 0)
    return np.maximum.accumulate(np.arange(values.shape[-1]) * opens, axis=-1)


def shared_values(stored: StoredBasis) -> Tensor:
    """Returns ``stored.values``, for a caller that takes one as a number, and builds no
    filter from them. A tied one gets the derivative of the mean of its copies."""
    values = stored.values
    if not follows_positions(stored):
        return values
    means = _mean_over_ties(values, tied_groups(to_numpy(values)))
    return values.detach() + (means - means.detach())


def _mean_over_ties(values: Tensor, group: np.ndarray) -> Tensor:
    first = from_host(group, values.device)
    means = values.scatter_reduce(1, first, values, 'mean', include_self=False)
    return _constant_at_zero(means.gather(1, first))


def check_precision(dtype: torch.dtype, device: torch.device) -> None:
    """Refuses products whose rounding would swamp the derivative."""
    is_exact = dtype == torch.float64 or (
        dtype == torch.float32
        and not torch.is_autocast_enabled(device.type)
        and float32_keeps_digits(device)
    )
    if not is_exact:
        raise ValueError(
            'A shape gradient divides by the gaps between eigenvalues, and so needs '
            'all the digits of float32. Turn off autocast and TF32 for this call, and '
            'keep the model in float32 or float64.'
        )


def with_constant_values(basis: BasisDict) -> BasisDict:
    """Returns the basis for a caller that reads no eigenvalue, and so needs no frames.
    It then gets one slot for each mode."""
    small = 'values', 'cutoff', 'distances'
    return basis | {key: basis[key].detach() for key in small}


class _Frames(NamedTuple):
    """The slots of all frames. Each adds up two modes of one component, and a mode that
    is tied with no other has a single slot."""

    origin: np.ndarray  # The first mode's position in the list of the kept modes.
    owner: np.ndarray  # The component.
    i: np.ndarray  # The column of the first mode.
    j: np.ndarray  # The column of the second. Slots with i > j subtract it.
    size: np.ndarray  # The number m of modes in their eigenspace.


def with_frames(stored: StoredBasis) -> StoredBasis:
    """Returns the basis with a frame in place of each eigenspace, and a derivative on
    the eigenvalue of each slot. Its tables have more columns if any modes are tied."""
    k = stored.values.size(1)
    return _widen(
        stored, np.flatnonzero(np.arange(k) < to_numpy(stored.count)[:, None]), k
    )[0]


def follow_positions(
    stored: StoredBasis, layout: Layout, k: int
) -> tuple[StoredBasis, Layout]:
    """As :func:`with_frames`, for a layer that uses the ``k`` lowest modes by this
    ``layout``. It returns their new layout too, whose ``modes`` carry derivatives."""
    modes, device = layout.modes, stored.vectors.device
    wide, frames, means = _widen(stored, to_numpy(modes.slot), k)
    origin = from_host(frames.origin, device)
    modes = Modes(*(field[origin] for field in modes))
    width = wide.values.size(1)
    value = wide.values[torch.arange(width, device=device) < wide.count[:, None]]
    top = band_tops(stored, means, layout.modes, k)[origin]
    if len(origin) > len(layout.modes.slot):
        layout = make_layout(wide, width, device)
    return wide, layout._replace(modes=modes._replace(value=value, band_top=top))


def band_tops(stored: StoredBasis, values: Tensor, modes: Modes, k: int) -> Tensor:
    """Returns ``modes.band_top``, with the derivatives of the cutoffs and of the table
    ``values``. A top is the stored eigenvalue that follows the kept ones, or else the
    cutoff, or else the last eigenvalue."""
    owner = modes.slot // k
    kept, count, cutoff = (
        owner.bincount()[owner],
        stored.count[owner],
        stored.cutoff[owner],
    )
    top = values[owner, kept.minimum(count - 1)]
    top = torch.where((kept == count) & (cutoff > 0), cutoff, top)
    return _constant_at_zero(modes.band_top + (top - top.detach()))


def _constant_at_zero(values: Tensor) -> Tensor:
    """An eigenvalue of zero stays zero. Masking it keeps the infinite slope that a
    square root has there out of the gradient."""
    return values.where(values > 0, 0)


def _widen(
    stored: StoredBasis, slot: np.ndarray, k: int
) -> tuple[StoredBasis, _Frames, Tensor]:
    """Takes the positions of the kept modes in a table of ``k`` columns. Returns their
    basis of frames, its slots, and each stored eigenvalue's mean over its copies."""
    values, device = stored.values, stored.vectors.device
    group = tied_groups(to_numpy(values))
    frames = _find_frames(slot, k, group)
    component = from_host(stored.component_ids(), device)
    assert stored.mass is not None and stored.distances is not None
    duals = (
        stored.mass[:, None] * stored.vectors if stored.duals is None else stored.duals
    )
    duals = duals.detach()

    def by_component(terms: Tensor) -> Tensor:
        return terms.new_zeros(len(values), terms.size(1)).index_add(
            0, component, terms
        )

    # This is E_jj / λ. Like every 'x - x.detach()', it is zero and has a derivative.
    carrier = stored.distances[:, :1]
    growth = by_component(duals * (carrier - carrier.detach()))
    means = _mean_over_ties(values.detach() * (1 + growth), group)
    count = np.bincount(frames.owner, minlength=len(values))
    stored = stored._replace(count=from_host(count, device))
    if len(frames.origin) == len(slot):  # No kept modes are tied.
        return stored._replace(values=means), frames, means

    check_basis_size(len(component), int(count.max()))
    column = np.arange(len(frames.owner)) - starts(count)[frames.owner]

    def table(entries: np.ndarray) -> Tensor:
        """Takes an entry for each slot, and returns them as ``[C, columns]``."""
        out = np.zeros((len(count), count.max()), entries.dtype)
        out[frames.owner, column] = entries
        return from_host(out, device)

    def take(rows: Tensor, columns: Tensor) -> Tensor:
        """Gathers the given columns of each node's component from ``[N, ..., k]``."""
        index = columns[component].view(len(rows), *[1] * (rows.dim() - 2), -1)
        return rows.gather(-1, index.expand(*rows.shape[:-1], -1))

    i, j, size = (table(a) for a in (frames.i, frames.j, frames.size))
    weight = ((1 + (frames.i != frames.j)) * frames.size) ** -0.5
    of_i, of_j = (
        table(weight * sign).to(values.dtype)[component]
        for sign in (1, np.sign(frames.j - frames.i))
    )

    def frame(rows: Any) -> Any:
        if rows is None:
            return None
        shape = len(rows), *[1] * (rows.dim() - 2), -1
        return take(rows, i) * of_i.view(shape) + take(rows, j) * of_j.view(shape)

    # This is E_ij / λ for i < j, and its negative for i > j.
    moved = stored.vectors - stored.vectors.detach()
    turn = take(duals, i) * take(moved, j) - take(duals, j) * take(moved, i)
    change = torch.where(i == j, growth.gather(1, i), by_component(turn) / 2)
    value = means.detach().gather(1, i) * (size > 0)
    wide = stored._replace(
        vectors=frame(stored.vectors),
        duals=frame(stored.duals),
        gradients=frame(stored.gradients),
        values=_constant_at_zero(value * (1 + size * change)),
    )
    return wide, frames, means


def _find_frames(slot: np.ndarray, k: int, group: np.ndarray) -> _Frames:
    """Lists all ordered pairs of tied modes, among those at these slots."""
    owner, column = np.divmod(slot, k)
    first = np.arange(len(slot)) - column + group[owner, column]
    size = np.bincount(first)[first]
    origin = np.arange(len(slot)).repeat(size)
    i, j = column[origin], column[runs(first, size)]
    return _Frames(origin, owner[origin], i, j, size[origin])
