"""The base class of the spectral layers that take edges, and hop along them.

A *hop* multiplies a signal by GCN's normalised adjacency matrix Â. In general PyG's
``propagate`` does that. For constant weights on the CPU, a cached sparse matrix is
several times as fast. It is used unless a hook, an explainer or a subclass needs to see
the messages.
"""

from functools import partial
from operator import attrgetter
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch_geometric.nn.aggr import SumAggregation
from torch_geometric.typing import Adj, OptTensor

from ..basis.cache import basis_cache
from ..checks import check_normalization, positive_int
from ..inputs.graph import check_node_ids, read_weights
from ..lookup.find import get_edges
from ..lookup.request import Edges, dense_like
from ..parts.chunks import forward_in_chunks
from ..parts.halo import Halo, narrow, remember_together, whole_degrees, widen
from ..solve.blocks import csr_tensors
from ..tracing import (
    LinearMap,
    as_constant,
    is_exporting_onnx,
    sparse_product,
    varies,
)
from .base import SpectralConv

# A sum of products takes this many entries at a time, which fit the processor's cache.
_SLAB_ENTRIES = 2**18


class HopOptions(NamedTuple):
    """What turns a list of edges into the matrix Â."""

    forwards: bool  # Whether messages go from the first row of the list to the second.
    keep_loops: bool  # Whether the list's own self-loops count.
    new_loop: float  # The weight of the loop that is added to each node without one.
    normalize: bool  # Whether a weight is divided by sqrt(degree) of each of its ends.
    dtype: torch.dtype


class Hop(NamedTuple):
    """The matrix Â of one call. It is given either by ``weight`` and ``loop``, for
    PyG's ``propagate``, or by the cached sparse ``matrices``."""

    forwards: bool  # As in ``HopOptions``.
    halo: Optional[Halo]  # As in ``Edges``.
    edge_index: Tensor
    weight: Optional[Tensor]  # [E], or [E, F] for a weight in each channel.
    loop: Optional[Tensor]  # [N]: the weights of the added loops.
    matrices: Optional[List[Tensor]]  # The three CSR tensors of Â, and those of Â'.


class SpectralGraphConv(SpectralConv):
    """A spectral layer that is called as ``conv(x, edge_index, edge_weight, basis)``.

    Its ``forward`` starts with ``read_edges``. A subclass with a local term sets
    ``hops``, gets Â from ``make_hop``, and multiplies by it with ``hop``, or by a
    polynomial in it with ``polynomial``.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        leading: list[int],
        k: int,
        normalization: Optional[str],
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault('aggr', 'add')
        super().__init__(in_channels, out_channels, leading, k, normalization, **kwargs)
        check_normalization(normalization)
        if not isinstance(self.aggr_module, SumAggregation):
            raise ValueError(
                f"'{type(self).__name__}' is a graph filter, whose terms are sums. "
                f"Leave out aggr={self.aggr!r}, or use a layer such as 'SAGEConv'."
            )

    def read_edges(
        self,
        x: Tensor,
        edge_index: Optional[Adj],
        edge_weight: OptTensor,
        basis: Optional[Dict[str, Tensor]],
    ) -> Optional[Edges]:
        """Checks the features, and turns any form of adjacency into an edge list."""
        self.read_features(x, self.node_dim)
        if hasattr(self, 'edge_type_weight'):  # 'to_hetero_with_bases' adds it.
            if self.spectral:
                raise ValueError(
                    "'to_hetero_with_bases' weighs messages by their relation, but a "
                    "spectral term sends none. Use 'to_hetero' or 'HeteroConv' instead."
                )
        if edge_index is None:
            return None
        else:
            like = x if x.layout == torch.strided else dense_like(x)
            edges = get_edges(
                like, self.node_dim, edge_index, edge_weight, basis, self.hops > 0
            )
            return edges if self.spectral else _with_checked_weights(edges)

    def make_hop(
        self,
        edges: Optional[Edges],
        keep_loops: bool = True,
        new_loop: float = 1.0,
        normalize: bool = True,
        reverse: bool = False,
        gate: OptTensor = None,
    ) -> Hop:
        """Returns Â, which by default is that of ``GCNConv``.

        ``HopOptions`` describes ``keep_loops``, ``new_loop`` and ``normalize``. With
        ``reverse``, messages go against the layer's ``flow``. A ``gate`` of shape
        ``[E, F]`` multiplies each edge's message. The added loops have no row in it,
        and so they are left out.
        """
        if edges is None:
            raise ValueError(
                "A local term needs 'edge_index'. For a mesh, add it with "
                "'FaceToEdge(remove_faces=False)'."
            )
        assert self.hops > 0, "Set 'hops' to the reach of the layer's local term."
        forwards = (self.flow == 'source_to_target') != reverse
        options = HopOptions(
            forwards, keep_loops, new_loop, normalize, self.weight.dtype
        )
        # The edges have a name only if they are constants on the CPU.
        if edges.name != '' and gate is None and self._sends_plain_messages():
            matrices = _cached_matrices(edges, options)
            return Hop(forwards, edges.halo, edges.ends, None, None, matrices)
        weight, loop = hop_weights(edges, options)
        ends = edges.ends.flip(0) if reverse else edges.ends
        if gate is None:
            return Hop(forwards, edges.halo, ends, weight, loop, None)
        self._undo_decomposition()
        return Hop(forwards, edges.halo, ends, weight.unsqueeze(1) * gate, None, None)

    def hop(self, x: Tensor, hop: Hop) -> Tensor:
        """Returns ``Â x``."""
        halo, loop, matrices = hop.halo, hop.loop, hop.matrices
        if halo is not None:  # Add rows for the neighbours that other ranks hold.
            x = widen(x, halo, self.node_dim, hop.forwards)
        if matrices is not None:
            out = _sparse_hop(x, matrices, self.node_dim)
        else:
            # propagate_type: (x: Tensor, edge_weight: OptTensor)
            out = self.propagate(hop.edge_index, x=x, edge_weight=hop.weight)
            if loop is not None:
                out = (out + self._along_nodes(loop, x) * x).to(x.dtype)
        return out if halo is None else narrow(out, halo, self.node_dim, hop.forwards)

    def polynomial(self, h: Tensor, gains: Tensor, r: Tensor, hop: Hop) -> Tensor:
        """Returns ``Σ_j Â^j h diag(gains[j - 1]) + (Â - I) r``, for ``j`` from 1 to the
        number of rows of ``gains``. It takes that many hops."""
        matrices = hop.matrices
        if matrices is not None and hop.halo is None:
            return _sparse_polynomial(h, gains, r, matrices, self.node_dim)
        inner, power = r + h * gains[0], h
        for gain in gains.unbind(0)[1:]:
            power = self.hop(power, hop)
            inner = inner + power * gain
        return self.hop(inner, hop) - r

    def message(self, x_j: Tensor, edge_weight: OptTensor) -> Tensor:
        assert edge_weight is not None
        return self._along_nodes(edge_weight, x_j) * x_j

    def _along_nodes(self, weight: Tensor, x: Tensor) -> Tensor:
        """Reshapes weights ``[N]`` or ``[N, F]`` so that they broadcast over ``x``."""
        while weight.dim() < x.dim() - self.node_dim % x.dim():
            weight = weight.unsqueeze(1)
        return weight

    @torch.jit.unused
    def _sends_plain_messages(self) -> bool:
        """Whether a sparse product would do just what ``propagate`` does: no explainer
        or hook watches the messages, and none of PyG's steps has been replaced."""
        return (
            not (self.explain or any(_hooks(self)))
            and _steps(type(self)) == _PLAIN_STEPS
            and vars(self).keys().isdisjoint(_STEP_NAMES)
            and type(self.aggr_module) is SumAggregation
        )

    @torch.no_grad()
    def forward_in_chunks(
        self,
        x: Tensor,
        edge_index: Optional[Adj],
        edge_weight: OptTensor = None,
        *,
        basis: Optional[Dict[str, Tensor]],
        edge_attr: OptTensor = None,
        chunk_size: int = 65536,
    ) -> Tensor:
        r"""Returns what :meth:`forward` does, without gradients, from
        :obj:`chunk_size` consecutive nodes at a time.

        The arguments and the result may stay on the host. Only one chunk, with the
        nodes that its local term reaches, is on the layer's device at a time.
        """
        chunk_size = positive_int('chunk_size', chunk_size)
        edges = self.read_edges(x, edge_index, edge_weight, None)
        ends, weight = (None, None) if edges is None else edges[:2]
        return forward_in_chunks(self, x, ends, weight, basis, edge_attr, chunk_size)


# These read the methods and the hooks by which a user can change PyG's message passing.
_STEP_NAMES = 'message', 'aggregate', 'update'
_steps = attrgetter(*_STEP_NAMES)
_PLAIN_STEPS = _steps(SpectralGraphConv)
_hooks = attrgetter(
    *(
        f'_{step}_forward_{hooks}'
        for step in ('propagate', 'message', 'aggregate')
        for hooks in ('pre_hooks', 'hooks')
    )
)


def hop_weights(edges: Edges, options: HopOptions) -> Tuple[Tensor, Tensor]:
    """Returns the entries of Â: one for each edge, and one for each node's added loop.

    PyG's ``gcn_norm`` gives the same matrix. But its shapes depend on the data, which
    compilers cannot follow, and it may lose precision by summing degrees in 16 bits.
    """
    forwards, keep_loops, new_loop, normalize, dtype = options
    source, target = edges.ends[1 - int(forwards)], edges.ends[int(forwards)]
    given, halo = edges.weight, edges.halo
    dtype = torch.promote_types(dtype, torch.float32)
    if given is None:
        weight = torch.ones_like(source, dtype=dtype)
    else:
        weight = given.to(torch.promote_types(dtype, given.dtype))
    is_loop = source == target
    loop = weight.new_full([edges.num_nodes], new_loop)
    if halo is not None:  # A node of the halo gets its loop from its own rank.
        loop = torch.cat([loop, loop.new_zeros(halo.nodes.size(0))])
    if keep_loops:  # A node that has a loop of its own gets no new one.
        own = torch.zeros_like(loop).scatter_add(0, target, is_loop.to(loop.dtype))
        loop = loop.masked_fill(own > 0, 0)
    else:
        weight = weight.masked_fill(is_loop, 0)
    if normalize:
        degree = loop.scatter_add(0, target, weight)
        if halo is not None:
            degree = whole_degrees(degree, halo, forwards)
        scale = degree.masked_fill(degree == 0, float('inf')).rsqrt()
        weight = scale.index_select(0, source) * weight * scale.index_select(0, target)
        loop = scale * loop * scale
    return weight.to(dtype), loop.to(dtype)


@torch.jit.unused
def _cached_matrices(edges: Edges, options: HopOptions) -> List[Tensor]:
    """Returns the CSR tensors of Â, and those of Â' for the backward pass."""

    def make(edges: Edges) -> List[Tensor]:
        if edges.halo is None:  # Otherwise 'localise' has already checked the ids.
            check_node_ids(edges.ends.numpy(), edges.num_nodes)
        if edges.weight is not None:
            read_weights(edges.weight.detach())  # This refuses faulty weights.
        weight, loop = hop_weights(edges, options)
        entries, n = torch.cat([weight, loop]), len(loop)
        first, second = (np.append(end, np.arange(n)) for end in edges.ends.numpy())
        matrix = scipy.sparse.csr_array((entries.numpy(), (first, second)), (n, n))
        # Â has a row for each node that receives messages.
        transpose = matrix.T.tocsr()
        pair = [transpose, matrix] if options.forwards else [matrix, transpose]
        return [t for m in pair for t in csr_tensors(m, entries.dtype, entries.device)]

    key = edges.name, edges.num_nodes, options
    make_once = partial(as_constant, make, edges)
    if edges.halo is not None:
        return remember_together('hop', key, make_once, edges.halo.route)
    return basis_cache.remember('hop', key, make_once)


@torch.jit.unused
def _sparse_hop(x: Tensor, matrices: List[Tensor], node_dim: int) -> Tensor:
    """Returns ``Â x`` by the cached matrices, in 32 bits at least."""
    rows = x.movedim(node_dim, 0).to(matrices[2].dtype)
    out = LinearMap.apply(rows, sparse_product, False, *matrices)
    return out.to(x.dtype).movedim(0, node_dim).contiguous()


@torch.jit.unused
def _sparse_polynomial(
    h: Tensor, gains: Tensor, r: Tensor, matrices: List[Tensor], node_dim: int
) -> Tensor:
    """Does ``polynomial`` by the cached matrices, in 32 bits at least."""
    dtype = matrices[2].dtype
    h, gains, r = h.to(dtype), gains.to(dtype), r.to(dtype)
    # Even a reshape that changes nothing would make the gradient of h a view, to which
    # autograd cannot add that of another term in place.
    if h.dim() == 2:
        return _Polynomial.apply(h, gains, r, *matrices)
    h, r = h.movedim(node_dim, 0), r.movedim(node_dim, 0)
    gains = gains.tile(h.shape[1:-1].numel())  # Further signals count as channels.
    out = _Polynomial.apply(h.flatten(1), gains, r.flatten(1), *matrices)
    return out.view(h.shape).movedim(0, node_dim).contiguous()


class _Polynomial(torch.autograd.Function):
    """Computes ``SpectralGraphConv.polynomial`` and its gradients in place.

    Autograd would allocate a new signal for each sum and product, in both passes. On a
    large graph, that costs more time than the hops themselves. The arguments are ``h``,
    ``gains``, ``r`` and the ``matrices`` of a ``Hop``. The signals are ``[N, F]``.
    """

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        h, gains, r, *matrices = arguments
        inner, power = torch.addcmul(r, h, gains[0]), h
        for gain in gains[1:]:
            power = sparse_product(power, False, *matrices)
            inner.addcmul_(power, gain)
        del power  # The next product can then reuse its memory.
        return sparse_product(inner, False, *matrices).sub_(r)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        h, gains, _, *matrices = inputs
        ctx.save_for_backward(h, gains, *matrices)
        ctx.save_for_forward(h, gains, *matrices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        h, gains, *matrices = ctx.saved_tensors
        power, powers = grad, []  # These are Â' grad, Â'² grad, and so on.
        for _ in gains:
            power = LinearMap.apply(power, sparse_product, True, *matrices)
            powers.append(power)
        of_gains = torch.stack([_channel_products(h, power) for power in powers])
        # The last power is overwritten by the gradient of h, and the first by that of
        # r, unless they are one tensor, or a second derivative or 'vmap' forbids it.
        if len(powers) > 1 and not (torch.is_grad_enabled() or varies(grad, gains)):
            of_h = powers.pop().mul_(gains[-1])
            for power, gain in zip(powers, gains):
                of_h.addcmul_(power, gain)
            of_r = powers[0].sub_(grad)
        else:
            of_h, of_r = sum(map(torch.mul, powers, gains)), powers[0] - grad
        return of_h, of_gains, of_r, *[None] * len(matrices)

    @staticmethod
    def jvp(ctx: Any, of_h: Tensor, of_gains: Tensor, of_r: Tensor, *_: Any) -> Tensor:
        h, gains, *matrices = ctx.saved_tensors
        from_gains = _Polynomial.apply(h, of_gains, torch.zeros_like(h), *matrices)
        return _Polynomial.apply(of_h, gains, of_r, *matrices) + from_gains

    @staticmethod
    def vmap(info: Any, dims: tuple, *arguments: Tensor) -> tuple:
        # Each channel is filtered by itself, so the batch becomes further channels.
        size = info.batch_size
        joined = (
            t.tile(size) if dim is None else t.movedim(dim, 1).flatten(1)
            for t, dim in zip(arguments[:3], dims)
        )
        out = _Polynomial.apply(*joined, *arguments[3:])
        return out.unflatten(1, [size, -1]), 1


def _channel_products(a: Tensor, b: Tensor) -> Tensor:
    """Returns the inner product of two signals ``[N, F]`` in each channel."""
    rows = max(_SLAB_ENTRIES // max(a.size(1), 1), 1)
    sums = [(p * q).sum(0) for p, q in zip(a.split(rows), b.split(rows))]
    return torch.stack(sums).sum(0)


def _with_checked_weights(edges: Edges) -> Edges:
    """Refuses faulty weights in a layer without a spectral term. In other layers, the
    search for the basis does that."""
    weight = edges.weight
    if weight is None or edges.halo is not None or is_exporting_onnx():
        return edges
    check = torch.ops.torch_geometric_spectral.check_edges
    # The check returns 1. We multiply by it, so that a compiler cannot drop the check.
    one = check(edges.ends, weight.detach(), edges.num_nodes)
    return Edges(edges.ends, weight * one, edges.num_nodes, edges.name, None)
