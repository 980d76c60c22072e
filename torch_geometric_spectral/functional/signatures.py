"""The heat kernel signature, which describes each point of a shape by its basis."""

import math
from collections.abc import Sequence
from typing import Union

import numpy as np
import torch
from torch import Tensor

from ..basis.stored import BasisDict, read_basis
from ..checks import MAX_ENTRIES, positive_int
from ..filters import Modes
from ..lookup.find import all_modes
from .guards import exact_dtype

# A mode decays as exp(-t λ). The first default time t is that at which a mode at the
# band's top has decayed to exp(-_DECAY). The last is that at which the mode with the
# lowest positive eigenvalue has done so.
_DECAY = math.log(1e4)
_ZERO = 1e-6  # An eigenvalue below this share of the largest kept one counts as zero.
MAX_TIMES = 10_000  # A signature may have this many times.


def heat_kernel_signature(
    basis: BasisDict, times: Union[int, Sequence[float], Tensor] = 16
) -> Tensor:
    r"""Returns :math:`\sum_j e^{-t \lambda_j} \mathbf{v}_j^2`, the heat that is left at
    each point a time :math:`t` after it was put there (Sun, Ovsjanikov and Guibas
    2009). It does not depend on rigid motion, and hardly on the triangulation.

    On a surface it tends to :math:`1 / \text{area}`, and a vertex in no face gets 0.
    For a network's inputs, use :class:`AddHeatKernelSignature`.

    Args:
        basis (dict): An eigenbasis, of one shape or graph, or of a batch.
        times (int or [float], optional): The times, or their number, which is at most
            10,000. Given a number, each component gets its own times, evenly spaced in
            their logarithm. They run from :math:`4 \ln 10` divided by the top of its
            band to :math:`4 \ln 10` divided by its lowest positive eigenvalue.
            (default: :obj:`16`)

    Returns:
        A tensor of shape :math:`(N, T)`.

    Example:
        >>> from torch_geometric_spectral import laplacian_eigenbasis
        >>> basis = laplacian_eigenbasis(torch.tensor([[0, 1], [1, 0]]))
        >>> heat_kernel_signature(basis, [0.0, 0.5])
        tensor([[1.0000, 0.6839],
                [1.0000, 0.6839]])
    """
    return signature(basis, times, _DECAY)


def signature(
    basis: BasisDict, times: Union[int, Sequence[float], Tensor], last_decay: float
) -> Tensor:
    """Computes :func:`heat_kernel_signature`, with a choice of the last time. If
    ``times`` is a count, the last time is ``last_decay`` divided by the lowest positive
    eigenvalue of each component."""
    if times.is_complex() if isinstance(times, Tensor) else np.iscomplexobj(times):
        raise ValueError(
            "'times' is complex, but a signature is real. For a complex time t, call "
            "'spectral_diagonal' with 'lambda v: (-t * v).exp().real' and with its "
            "'.imag', and join the two results with 'torch.complex'."
        )
    stored = read_basis(basis)
    eigenbasis = all_modes(basis, dtype=exact_dtype(stored.vectors))
    modes = eigenbasis.modes
    if (times.dim() if isinstance(times, Tensor) else np.ndim(times)) == 0:
        count = check_times(times, len(stored.vectors))
        t = _spaced_times(stored.values, modes, count, last_decay)
    else:
        t = torch.as_tensor(times, dtype=modes.value.dtype, device=modes.value.device)
        if t.dim() != 1 or not (t.isfinite() & (t >= 0)).all():
            raise ValueError(
                "'times' must be a count, or a list of finite times from 0 upwards."
            )
        check_times(max(len(t), 1), len(stored.vectors))
    decay = torch.exp(-t * modes.value[:, None])
    return eigenbasis.diagonal(decay).to(stored.vectors.dtype)


def check_times(times: object, num_nodes: int = 1) -> int:
    """Returns a count of times as an ``int``, or refuses it."""
    count = positive_int('times', times)
    if count > MAX_TIMES or count * num_nodes > MAX_ENTRIES:
        raise ValueError(
            f"'times' asks for {count:,} times at each node. The limits are "
            f'{MAX_TIMES:,} times, and {MAX_ENTRIES:,} entries in all. Ask for fewer.'
        )
    return count


def _spaced_times(
    values: Tensor, modes: Modes, count: int, last_decay: float
) -> Tensor:
    """Returns a row of ``count`` times for each kept mode. They depend only on the
    mode's component. ``values`` is the table of eigenvalues, ``[components, k]``."""
    top = torch.where(modes.band_top > 0, modes.band_top, 1)
    least = _ZERO * values.amax(dim=1)
    component = modes.slot // values.size(1)
    # The minimum is taken over the slots, where tied eigenvalues share its gradient.
    positive = modes.value.where(modes.value > least[component], math.inf)
    lowest = values.new_full([len(values)], math.inf)
    lowest = lowest.scatter_reduce(0, component, positive, 'amin')[component]
    steps = torch.linspace(0, 1, count, dtype=top.dtype, device=top.device)
    span = (last_decay / _DECAY * top / lowest).clamp(min=1)
    return _DECAY / top[:, None] * span[:, None] ** steps
