"""The basis of a layer whose edge weights are learned, or masked by an explainer.

The modes then change with the weights, so they are solved again whenever those change.
A layer uses the ``LearnedBasis`` like any other, and the weights get their gradient.
"""

import weakref
from typing import Any, Optional

import torch
from torch import Tensor

from ..basis.basis import Basis
from ..basis.cache import basis_cache, digest
from ..basis.stored import BasisDict, read_basis
from ..laplacians.graph import GraphOptions
from ..lookup.find import find_basis, graph_options
from ..lookup.request import Edges, Request
from ..tracing import as_constant, is_exporting, varies
from .backward import Respond, check_derivatives, tie_to_weights
from .eigenpairs import Decomposition, decompose
from .weights import copy_graph

_NOT_COMPILED = (
    "Gradients to edge weights are not compiled. Leave out 'fullgraph=True', or detach "
    'the weights.'
)

# These are the decompositions that the cache or an unfinished backward pass still
# holds. Gradient checkpointing calls a layer a second time, and finds its first vectors
# here, whose signs another solve might change.
_in_use: weakref.WeakValueDictionary[tuple, Decomposition] = (
    weakref.WeakValueDictionary()
)


def modes_follow_weights(
    conv: Any, edges: Optional[Edges], basis: Optional[BasisDict]
) -> bool:
    """Whether the layer needs a ``LearnedBasis``, given that its weights require grad
    or that an explainer masks its edges. It refuses a call whose output does not depend
    on the weights or the mask at all."""
    if basis is None or read_basis(basis).follows_edges:
        return edges is not None and not is_exporting()
    if conv.hops == 0:
        raise ValueError(
            'The edges have masks or require grad, but nothing here depends on them: '
            'the basis is a view or belongs to a mesh or a matrix, and there is no '
            "local term. Leave out 'basis', explain with node masks, or detach the "
            'weights.'
        )
    return False


@torch.compiler.disable(reason=_NOT_COMPILED)
def learned_basis(
    conv: Any, x: Tensor, edges: Any, basis: Optional[BasisDict], request: Request
) -> 'LearnedBasis':
    """Returns the basis of the layer's edges, weighted by any explainer's mask."""
    mask = None
    if conv.explain:  # PyG's explainers leave their mask on the layer.
        mask = conv._edge_mask
        if mask is None or mask.shape != edges.ends.shape[1:]:
            raise ValueError(
                'The explainer gives the spectral term no mask with one number for '
                "each of its edges. Use an algorithm such as 'GNNExplainer'."
            )
        mask = mask.sigmoid() if conv._apply_sigmoid else mask.clamp(min=0)
    if varies(edges.weight, mask):
        conv.check_smooth()
    signal, respond = conv.signal_and_response(x)
    return LearnedBasis(signal, respond, edges, mask, basis, request)


class LearnedBasis(Basis):
    """The basis for the spectral term ``V respond(V' x)``. Its ``synthesise`` must be
    given exactly ``respond(V' x)``, since it derives the weights' gradient from ``x``
    and ``respond``, and not from its argument.

    A ``mask`` multiplies the weights. The modes come from these weights, so a given
    ``basis`` is only checked, and supplies the options of the Laplacian.
    """

    def __init__(
        self,
        x: Tensor,
        respond: Respond,
        edges: Edges,
        mask: Optional[Tensor],
        basis: Optional[BasisDict],
        request: Request,
    ) -> None:
        ends, weight, options = edges.ends, edges.weight, graph_options(request)
        stored = None if basis is None else read_basis(basis)
        check_derivatives(stored, weight, mask)
        if stored is not None:
            fixed = edges._replace(weight=None if weight is None else weight.detach())
            find_basis(x, fixed, basis, request)  # This refuses a stale basis.
            given = as_constant(lambda s: s.options, stored)
            options = given._replace(dtype=options.dtype)
        if mask is not None:  # An edge's two directions may have different masks.
            ends, weight = _masked(ends, weight, mask)
            options = options._replace(symmetrize=True)
        assert weight is not None
        graph = ends, weight.detach(), edges.num_nodes, options
        self.solved = as_constant(
            _decompose, *graph, request.k, request.dtype, x.device
        )
        # In place of 'Basis.__init__', we take over the attributes of the solved basis.
        vars(self).update(vars(self.solved.basis), node_dim=request.node_dim)
        self.x, self.respond, self.weight = x, respond, weight

    @torch.compiler.disable(reason=_NOT_COMPILED)
    def synthesise(self, coefficients: Tensor) -> Tensor:
        out = self.solved.basis.synthesise(coefficients)
        if varies(self.weight):
            x = self.x.to_dense().to(self.dtype).movedim(self.node_dim, 0)
            out = tie_to_weights(out, x, self.weight, self.solved, self.respond)
        return out.movedim(0, self.node_dim).contiguous()


def _masked(
    ends: Tensor, weight: Optional[Tensor], mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Multiplies the weights by the mask. An edge is left out if its weight or its mask
    is a constant zero, since the product then stays zero and needs no derivative."""
    weight = torch.ones_like(mask) if weight is None else weight
    on = ((weight != 0) | varies(weight)) & ((mask != 0) | varies(mask))
    return ends[:, on], (weight * mask)[on]


def _decompose(
    ends: Tensor,
    weight: Tensor,
    num_nodes: int,
    options: GraphOptions,
    k: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Decomposition:
    """Solves for these weights, unless another layer has done so in this step."""
    key = digest(ends), digest(weight), num_nodes, options, k, dtype, device

    def make() -> Decomposition:
        basis_cache.expect_new_graphs()  # The cache must not warn about its misses.
        if (found := _in_use.get(key)) is None:
            copy = copy_graph(ends, weight, num_nodes, options)
            _in_use[key] = found = decompose(copy, k, dtype, device)
        return found

    return basis_cache.remember('learned', key, make, keep=1)
