"""A basis that is ready for use, and its two Fourier transforms."""

from typing import Any, NamedTuple, Optional

import numpy as np
import torch
from torch import Tensor

from .. import large
from ..filters.modes import Modes
from ..library import NAMESPACE, register
from ..solve.ties import eigenspace_ranks, whole_eigenspaces
from . import onnx
from .layout import Layout, arrange, lay_out, multiply, multiply_transposed, subdivide
from .ranks import plan_exchange
from .stamp import offsets, read_stamp
from .stored import StoredBasis


class Basis(NamedTuple):
    """The first ``k`` modes of a stored basis. It holds only tensors, so scripts and
    compiled graphs carry it as they carry any other."""

    vectors: Layout
    gradients: Layout  # With ``D`` rows for each node. Empty if none are stored.
    modes: Modes
    mass: Tensor  # [N], or [0] for the identity.
    shared: Tensor  # [2, n]: the slots that ranks add up, and their places in the sum.
    group: Tensor  # The ranks' handle and the sum's size, or [0]. On the host.


def analyse(basis: Basis, x: Tensor, node_dim: int = 0) -> Tensor:
    """``V' M x``, from ``[N, ...]`` to ``[S, ...]``. The nodes may stand elsewhere."""
    if node_dim % x.dim() != 0:
        x = x.movedim(node_dim % x.dim(), 0)
    if basis.mass.size(0) > 0:
        x = x * basis.mass.view([-1] + [1] * (x.dim() - 1))
    if not torch.jit.is_scripting():
        if onnx.is_exporting():
            return onnx.analyse(basis.vectors, x)
    main, blocks, source, target, buckets = basis.vectors
    out = torch.ops.torch_geometric_spectral.analyse(
        x, main, blocks, source, target, buckets, basis.modes.slot.size(0)
    )
    if basis.group.size(0) == 0:
        return out
    return torch.ops.torch_geometric_spectral.all_reduce(out, basis.shared, basis.group)


def synthesise(
    layout: Layout, coefficients: Tensor, num_rows: int, node_dim: int = 0
) -> Tensor:
    """``V c``, from ``[S, ...]`` to ``[num_rows, ...]``, for a basis's vectors or
    gradients. The nodes then move to ``node_dim``."""
    if not torch.jit.is_scripting():
        if onnx.is_exporting():
            return onnx.synthesise(layout, coefficients, node_dim)
    main, blocks, source, target, buckets = layout
    out = torch.ops.torch_geometric_spectral.synthesise(
        coefficients, main, blocks, source, target, buckets, num_rows
    )
    return out if node_dim % out.dim() == 0 else out.movedim(0, node_dim).contiguous()


def diagonal(basis: Basis, gains: Tensor, num_nodes: int) -> Tensor:
    """``sum_j gains[j] v_j^2``, from ``[S, F]`` to ``[N, F]``."""
    vectors = basis.vectors
    squares = vectors._replace(main=vectors.main**2, blocks=vectors.blocks**2)
    return synthesise(squares, gains, num_nodes)


def _register_product(name: str, product: Any, adjoint: str) -> None:
    """The two transforms are linear, and each is the other's gradient."""

    def empty(x: Tensor, *arguments: Any) -> Tensor:
        return x.new_empty(arguments[-1], *x.shape[1:])

    def forward(x: Tensor, *arguments: Any) -> Tensor:
        out = large.empty((arguments[-1], *x.shape[1:]), x.dtype, x.device)
        product(Layout(*arguments[:-1]), x.flatten(1).contiguous(), out.flatten(1))
        return out

    def save(ctx: Any, inputs: tuple, output: Tensor) -> None:
        # The table of buckets must stay on the host, whatever hooks are set.
        ctx.save_for_backward(*inputs[1:-2])
        ctx.buckets, ctx.size = inputs[-2], inputs[0].size(0)

    def backward(ctx: Any, grad: Tensor) -> tuple:
        operator = getattr(torch.ops.torch_geometric_spectral, adjoint)
        return operator(grad, *ctx.saved_tensors, ctx.buckets, ctx.size), *[None] * 6

    tensors = ', '.join(f'Tensor {field}' for field in ('x', *Layout._fields))
    register(f'{name}({tensors}, SymInt size) -> Tensor', forward, empty)
    torch.library.register_autograd(
        f'{NAMESPACE}::{name}', backward, setup_context=save
    )


_register_product('analyse', multiply_transposed, adjoint='synthesise')
_register_product('synthesise', multiply, adjoint='analyse')


def component_ids(stored: StoredBasis) -> np.ndarray:
    """Each node's row of ``stored['values']``, in a batch too."""
    stamp = read_stamp(stored['stamp'], 'The eigenbasis')
    return stored['component'].cpu().numpy() + offsets(stamp.parts, stamp.nodes)


def choose_component(stored: StoredBasis, component: Optional[int]) -> int:
    """The given component, or else the largest."""
    if component is None and len(stored['component']) > 0:
        return int(np.bincount(component_ids(stored)).argmax())
    if component is None or not 0 <= component < len(stored['values']):
        raise ValueError(
            f"'component' must count from 0 and be below {len(stored['values'])}, the "
            f'number of components (got {component}).'
        )
    return component


def prepare(stored: StoredBasis, k: int, dtype: torch.dtype) -> Basis:
    """Lays out what the solver would have stored, had it been asked for ``k``."""
    device, component = stored['vectors'].device, component_ids(stored)
    values, count, cutoff = (
        stored[key].cpu().numpy() for key in ('values', 'count', 'cutoff')
    )
    (cut,) = np.nonzero(count > k)
    if len(cut) > 0:
        count, cutoff = count.copy(), cutoff.copy()
        count[cut] = whole_eigenspaces(values[cut], k)
        cutoff[cut] = values[cut, count[cut]]
    arrangement = arrange(component, count, k)

    def columns(matrix: Tensor) -> Tensor:  # [N, D, any] to [N D, k].
        matrix = matrix[..., :k].to(dtype)
        if len(cut) > 0:
            kept = torch.from_numpy(np.arange(k) < count[component, None])
            matrix = matrix * kept.to(device)[:, None]
        return matrix.flatten(0, 1)

    vectors = lay_out(columns(stored['vectors'][:, None]), arrangement)
    gradients = Layout(*(part.new_zeros([0] * part.dim()) for part in vectors))
    if (field := stored.get('gradients')) is not None:
        gradients = lay_out(columns(field), subdivide(arrangement, field.size(1)))
    arrays = _modes(values, count, cutoff, arrangement.slot, k)
    modes = Modes(*(torch.from_numpy(array).to(device) for array in arrays))
    mass = stored.get('mass', vectors.main.new_zeros(0))
    exchange = plan_exchange(stored, arrangement.slot, k)
    return Basis(vectors, gradients, modes, mass.to(dtype), *exchange)


def _modes(
    values: np.ndarray, count: np.ndarray, cutoff: np.ndarray, slot: np.ndarray, k: int
) -> tuple[np.ndarray, ...]:
    owner, rank = np.divmod(slot, k)
    kept = rank < count[owner]
    value = values[owner, rank] * kept
    band_top = np.maximum(cutoff[owner], values[owner, count[owner] - 1])
    rank = eigenspace_ranks(value, rank, band_top)
    return value, band_top, cutoff[owner] > 0, rank, kept, slot
