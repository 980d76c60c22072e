"""The Fourier transform on a *shard*, which is one rank's view of a graph.

Each rank computes ``V' x`` on its own nodes, and one all-reduce adds up the
coefficients of the components that span ranks (see ``spanning.py``). The inverse
transform ``V c`` needs no message, since each rank has its own rows of ``V``.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..basis.basis import Basis
from ..basis.layout import Layout
from ..basis.stored import BasisDict, StoredBasis, read_basis
from ..devices import from_host
from ..tracing import NAMESPACE, LinearMap, as_constant, is_eager, register, to_numpy
from .messages import find_group, gather, group_handle, to_wire
from .spanning import places_among, shared_slots


class ShardBasis(Basis):
    """A rank's basis, whose ``analyse`` adds in the signal on the other ranks."""

    def __init__(
        self,
        stored: StoredBasis,
        layout: Layout,
        dtype: torch.dtype,
        node_dim: int,
        gradients: bool,
        k: int,
    ) -> None:
        super().__init__(stored, layout, dtype, node_dim, gradients)
        self.shared, self.group = as_constant(_plan_sum, stored, layout.modes.slot, k)

    def analyse(self, x: Tensor) -> Tensor:
        return add_over_ranks(super().analyse(x), self.shared, self.group)

    def transposed_gradient(self, field: Tensor) -> Tensor:
        own = super().transposed_gradient(field)
        return add_over_ranks(own, self.shared, self.group)


def connect(
    view: BasisDict,
    group: 'dist.ProcessGroup',
    spanning: np.ndarray,
    counts: np.ndarray,
) -> BasisDict:
    """Returns a rank's view with the two keys that the sum over ranks needs.

    ``spanning`` has the ascending ids of the components that span ranks, and ``counts``
    their numbers of modes. The key ``shared`` gives each of the view's components its
    place in ``spanning``, or -1. The key ``group`` holds the group's handle (see
    ``messages.py``), followed by ``counts``.
    """
    origin = read_basis(view).origin
    assert origin is not None
    return view | {
        'shared': origin.new_tensor(places_among(to_numpy(origin), spanning)),
        'group': origin.new_tensor(np.append(group_handle(group), counts)),
    }


def _read_group(stored: StoredBasis, k: int) -> tuple[int, np.ndarray]:
    """Returns the group's handle, and how many modes each spanning component uses."""
    assert stored.group is not None
    numbers = to_numpy(stored.group)
    return int(numbers[0]), numbers[1:].clip(max=k)


def _plan_sum(stored: StoredBasis, slot: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns the arguments ``shared`` and ``group`` of :func:`add_over_ranks`."""
    assert stored.shared is not None
    handle, counts = _read_group(stored, k)
    shared = shared_slots(to_numpy(slot), k, to_numpy(stored.shared), counts)
    group = torch.from_numpy(np.array([handle, counts.sum()]))
    return from_host(shared, slot.device), group


def add_over_ranks(coefficients: Tensor, shared: Tensor, group: Tensor) -> Tensor:
    """Replaces the coefficients of spanning components by their sums over all ranks.

    ``shared`` is from ``shared_slots``. ``group`` lies on the host, and holds the
    group's handle and the number of rows in the sum.
    """
    if is_eager():
        return _add_eagerly(coefficients, shared, group)
    return torch.ops.torch_geometric_spectral.all_reduce(coefficients, shared, group)


@torch.jit.unused
def _add_eagerly(coefficients: Tensor, shared: Tensor, group: Tensor) -> Tensor:
    # Every rank uses the sum, so the gradient of a term is the sum of the ranks'
    # gradients. The map is thus its own transpose.
    return LinearMap.apply(
        coefficients, lambda x, _: _all_reduce(x, shared, group), False
    )


def _all_reduce(coefficients: Tensor, shared: Tensor, group: Tensor) -> Tensor:
    (slots, places), (handle, size) = shared, group.tolist()
    if size == 0:
        return coefficients.clone(memory_format=torch.contiguous_format)
    peers = find_group(handle)
    dtype = torch.promote_types(coefficients.dtype, torch.float32)
    total = coefficients.new_zeros(size, *coefficients.shape[1:], dtype=dtype)
    total[places] = coefficients[slots].to(dtype)
    dist.all_reduce(total := to_wire(total, peers), group=peers)
    # A NaN may be another rank's sign that it has failed: see 'failing_together'.
    if total.flatten()[:1].isnan().any():
        gather(None, peers)
    sums = total.to(coefficients)[places]
    return coefficients.contiguous().index_copy(0, slots, sums)


@contextlib.contextmanager
def failing_together(
    stored: StoredBasis, shape: list[int], k: int, dtype: torch.dtype
) -> Iterator[None]:
    """Makes all ranks raise if the block raises a ``ValueError`` on this one. ``shape``
    is that of the signal, with its nodes first.

    The other ranks are by then waiting in the all-reduce for this rank's coefficients.
    So this rank takes part, and sends NaN. A rank that receives NaN asks all ranks
    whether they have an error. A call without errors thus needs no extra message.
    """
    try:
        yield
    except ValueError as error:
        handle, counts = _read_group(stored, k)
        if counts.any():
            peers, dtype = find_group(handle), torch.promote_types(dtype, torch.float32)
            nan = stored.vectors.new_full(
                [counts.sum(), *shape[1:]], torch.nan, dtype=dtype
            )
            dist.all_reduce(to_wire(nan.detach(), peers), group=peers)
            gather(error, peers)
        raise


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.shared, ctx.group = inputs[1:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    all_reduce = torch.ops.torch_geometric_spectral.all_reduce
    return all_reduce(grad, ctx.shared, ctx.group), None, None


register(
    'all_reduce(Tensor coefficients, Tensor shared, Tensor group) -> Tensor',
    _all_reduce,
    lambda coefficients, *_: coefficients.new_empty(coefficients.shape),
)
torch.library.register_autograd(
    f'{NAMESPACE}::all_reduce', _backward, setup_context=_save
)
