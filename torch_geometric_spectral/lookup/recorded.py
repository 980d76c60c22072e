"""The basis in scripts, and in compiled and exported programs.

The shapes inside a ``Basis`` depend on the graph, and a recorder cannot follow that.
So a program finds its basis by calling one custom op, and multiplies by it with
another. Both are defined in ``custom_ops.py``, and run the same code as an eager call.
"""

from typing import Dict, List, Optional

import torch
from torch import Tensor
from torch_geometric.typing import OptTensor

from ..basis.stored import read_basis
from ..filters import Modes
from ..parts.shard import add_over_ranks
from .request import Edges, Request, signal_shape


class RecordedBasis:
    """Stands in for ``Basis`` in recorded code, and has the same methods. TorchScript
    has no subclasses, so this class also does the work of ``ShardBasis``.

    ``tensors`` is the list that ``_get_basis`` in ``custom_ops.py`` returns.
    """

    def __init__(
        self, tensors: List[Tensor], has_duals: bool, num_nodes: int, node_dim: int
    ) -> None:
        value, band_top, truncated, ordinal, slot, mass, shared, group = tensors[:8]
        self.modes = Modes(value, band_top, truncated, ordinal, slot)
        self.mass, self.shared, self.group = mass, shared, group
        matrices = tensors[8:]  # Each is the five fields of a 'BlockMatrix'.
        self.vectors = matrices[:5]
        self.duals = matrices[5:10] if has_duals else matrices[:5]
        self.gradients = matrices[-5:]
        self.num_nodes, self.node_dim = num_nodes, node_dim

    def analyse(self, x: Tensor) -> Tensor:
        x = x if x.layout == torch.strided else x.to_dense()
        x = x.to(self.mass.dtype).movedim(self.node_dim, 0)
        if self.mass.size(0) > 0:
            x = x * self.mass.view([-1] + [1] * (x.dim() - 1))
        out = _multiply(self.duals, x, self.modes.slot.size(0), True)
        if self.group.size(0) > 0:
            out = add_over_ranks(out, self.shared, self.group)
        return out

    def synthesise(self, coefficients: Tensor) -> Tensor:
        out = _multiply(self.vectors, coefficients, self.num_nodes, False)
        return out.movedim(0, self.node_dim).contiguous()

    def gradient(self, coefficients: Tensor) -> Tensor:
        out = _multiply(self.gradients, coefficients, 3 * self.num_nodes, False)
        return out.unflatten(0, [self.num_nodes, 3])

    def transposed_gradient(self, field: Tensor) -> Tensor:
        slots = self.modes.slot.size(0)
        out = _multiply(self.gradients, field.flatten(0, 1), slots, True)
        if self.group.size(0) > 0:
            out = add_over_ranks(out, self.shared, self.group)
        return out

    def diagonal(self, gains: Tensor) -> Tensor:
        squares = [self.vectors[0] ** 2, self.vectors[1] ** 2] + self.vectors[2:]
        return _multiply(squares, gains, self.num_nodes, False)


def recorded_basis(
    x: Tensor,
    edges: Optional[Edges],
    basis: Optional[Dict[str, Tensor]],
    request: Request,
) -> RecordedBasis:
    """Records a call of ``find_basis``. A custom op takes no dictionary, so the basis
    travels as a string of its keys and a list of its tensors."""
    keys: List[str] = []
    tensors: List[Tensor] = []
    has_duals, weights_may_learn = False, False
    if basis is not None:
        stored = read_basis(basis)
        keys, tensors = list(basis.keys()), list(basis.values())
        has_duals = stored.duals is not None
        # The modes of a view do not depend on the edge weights. Their gradient then
        # comes from the local term alone, which recorded code can differentiate.
        weights_may_learn = stored.is_view and request.has_local_term
        if stored.gradients is not None and stored.values.requires_grad:
            if torch.is_grad_enabled():
                raise ValueError(
                    'The eigenbasis carries a derivative by the shape, which recorded '
                    'code, such as a script or an export, cannot give. Call the model '
                    'itself.'
                )
    _check_constant(tensors, "eigenbasis's tensors")

    ends: OptTensor = None
    weight: OptTensor = None
    if edges is not None:
        ends, weight = edges.ends, edges.weight
    if weight is not None:
        _check_constant([] if weights_may_learn else [weight], 'edge weights')
        weight = weight.detach()

    shape = signal_shape(x, request)
    found = torch.ops.torch_geometric_spectral.get_basis(
        # This stands in for the signal, of which the custom op needs no values.
        torch.empty([], dtype=request.dtype, device=x.device).expand(shape),
        ends,
        weight,
        ' '.join(keys),
        tensors,
        request.k,
        request.normalization,
        request.symmetrize,
        request.gradients,
        torch.compiler.is_compiling(),
    )
    return RecordedBasis(found, has_duals, shape[0], request.node_dim)


def _multiply(matrix: List[Tensor], x: Tensor, rows: int, transposed: bool) -> Tensor:
    """Multiplies ``[n, ..., F]`` by a matrix, which gives ``[rows, ..., F]``."""
    main, blocks, target, places, buckets = matrix
    out = torch.ops.torch_geometric_spectral.multiply(
        x.flatten(1).to(main.dtype),
        main,
        blocks,
        target,
        places,
        buckets,
        rows,
        transposed,
    )
    return out if x.dim() == 2 else out.reshape([rows] + list(x.shape[1:]))


def _check_constant(tensors: List[Tensor], what: str) -> None:
    for tensor in tensors:
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f'The {what} require grad, but get none from recorded code, such as a '
                f"script or an export. Call the layer itself, or '.detach()' them."
            )
