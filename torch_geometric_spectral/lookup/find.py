"""Finds the basis for a call: checks the one that was given, or solves for the edges.

Both take time, so their results go into the memory cache. A later call on the same
graph only has to hash the edges and the basis's small tensors, not its eigenvectors.

An ordinary call goes from ``get_basis`` to ``find_basis``, and then to ``_solve`` or to
``_check``.
"""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Dict, Optional, Union

import torch
from torch import Tensor
from torch_geometric.typing import Adj, OptTensor

from ..basis import verify
from ..basis.basis import Basis
from ..basis.cache import basis_cache, digest, fingerprints
from ..basis.derivative import (
    band_tops,
    check_constant_values,
    check_precision,
    follow_positions,
    follows_positions,
    shared_values,
    with_constant_values,
)
from ..basis.layout import Layout, make_layout
from ..basis.stored import BasisDict, StoredBasis, read_basis
from ..checks import check_basis_size
from ..devices import to_host
from ..filters import Modes
from ..inputs.adjacency import edge_list
from ..laplacians.graph import GraphLaplacian, GraphOptions
from ..parts.halo import localise
from ..parts.shard import ShardBasis, failing_together
from ..tracing import as_constant, is_eager, is_exporting, is_exporting_onnx, varies
from .onnx import ConstantBasis
from .recorded import RecordedBasis, recorded_basis
from .request import Edges, Request, signal_shape

if TYPE_CHECKING:
    AnyBasis = Union[Basis, RecordedBasis]
else:  # TorchScript reads annotations, and a script only ever holds this class.
    AnyBasis = RecordedBasis


def get_edges(
    x: Tensor,
    node_dim: int,
    adj: Adj,
    edge_weight: OptTensor,
    basis: Optional[Dict[str, Tensor]],
    has_local_term: bool,
) -> Edges:
    """Returns a layer's edges as a list whose node ids are rows of ``x``."""
    n = x.size(node_dim)
    ends, weight = edge_list(adj, edge_weight, n)
    name = ''
    if not torch.jit.is_scripting():
        is_plain = weight is None or (weight.is_cpu and not varies(weight))
        if is_eager() and ends.is_cpu and is_plain:
            name = as_constant(digest, ends, weight)
        if isinstance(basis, Basis):  # Only a stored basis can belong to a rank.
            basis = None
    if basis is not None:
        stored = read_basis(basis)
        if stored.group is not None:
            # The graph is spread over ranks, and the ids count in the whole graph.
            ends, name, halo = localise(
                x, n, ends, weight, name, stored, has_local_term
            )
            return Edges(ends, weight, n, name, halo)
    return Edges(ends, weight, n, name, None)


def get_basis(
    x: Tensor,
    edges: Optional[Edges],
    basis: Optional[Dict[str, Tensor]],
    request: Request,
) -> AnyBasis:
    """Returns the modes for signals like ``x``. They come from ``basis``, or if there
    is none from the ``edges``. Eager code, an export to ONNX and other recorded code
    each get their own class of basis."""
    if not torch.jit.is_scripting():
        if is_eager():
            return find_basis(x, edges, basis, request)
        if is_exporting_onnx():
            return ConstantBasis(find_basis, x, edges, basis, request)
        if basis is not None and follows_positions(read_basis(basis)):
            if not is_exporting():
                return _find_uncompiled(x, edges, basis, request)
    return recorded_basis(x, edges, basis, request)


def find_basis(
    x: Tensor, edges: Optional[Edges], basis: Optional[BasisDict], request: Request
) -> Basis:
    """Does :func:`get_basis` for eager code. It reads no values of ``x``."""
    for name, tensor in zip(('edges', 'edge weights'), edges or ()):
        if isinstance(tensor, Tensor) and tensor.device != x.device:
            raise ValueError(
                f"The {name} are on {tensor.device}, but 'x' is on {x.device}. Move "
                f"them together, with 'data.to(device)'."
            )
    if basis is None:
        stored, layout = as_constant(_solve, edges, request)
    elif (stored := read_basis(basis)).group is None:
        stored, layout = _check(x, edges, stored, request)
    else:
        # The graph is spread over ranks, and 'get_edges' has already checked the edges.
        # If one rank refuses its input here, all must raise, or the rest would hang.
        with failing_together(
            stored, signal_shape(x, request), request.k, request.dtype
        ):
            stored, layout = _check(x, None, stored, request)
        return ShardBasis(
            stored,
            layout,
            request.dtype,
            request.node_dim,
            request.gradients,
            request.k,
        )
    return Basis(stored, layout, request.dtype, request.node_dim, request.gradients)


@torch.compiler.disable(
    reason="Shape gradients are not compiled. Leave out 'fullgraph=True'."
)
def _find_uncompiled(*arguments: Any) -> Basis:
    return find_basis(*arguments)


def _solve(edges: Optional[Edges], request: Request) -> tuple[StoredBasis, Layout]:
    """Returns the basis of the edges, from the cache or from the solver."""
    if edges is None:
        raise ValueError(
            "The layer got neither edges nor a basis. Pass 'edge_index', or for a "
            "mesh 'basis=data.eigenbasis'."
        )
    k, n, device = request.k, edges.num_nodes, edges.ends.device
    options = graph_options(request)

    def make() -> tuple[StoredBasis, Layout]:
        check_basis_size(n, k)
        laplacian = GraphLaplacian.from_edges(edges.ends, edges.weight, n, options)
        stored = read_basis(
            basis_cache.build_basis(laplacian, k, options.dtype, device)
        )
        layout = make_layout(stored, k, device)
        return stored._replace(vectors=stored.vectors.to(device)), layout

    name = edges.name or fingerprints([edges[:2]], device)[0]
    return basis_cache.remember_basis((name, n, k, options, device), n, make)


def graph_options(request: Request) -> GraphOptions:
    """Returns the options for this request's solve, which needs at least float32."""
    dtype = torch.promote_types(request.dtype, torch.float32)
    return GraphOptions(request.normalization, request.symmetrize, 0.0, dtype)


def _check(
    x: Tensor, edges: Optional[Edges], stored: StoredBasis, request: Request
) -> tuple[StoredBasis, Layout]:
    """Refuses a basis that does not fit the call. Returns the basis to multiply by, and
    its layout."""
    stored.check_signal(x.size(request.node_dim), x.device)
    moves = varies(stored.values, stored.cutoff, stored.distances)
    if moves and not follows_positions(stored):
        check_constant_values(stored)
    if moves:
        check_precision(request.dtype, x.device)
    if request.dtype == torch.float16:
        verify.check_half(stored)
    layout = as_constant(_check_values, edges, stored, request.k, request.normalization)
    return follow_positions(stored, layout, request.k) if moves else (stored, layout)


def _check_values(
    edges: Optional[Edges], stored: StoredBasis, k: int, normalization: Optional[str]
) -> Layout:
    """Runs those checks of :func:`_check` that read the values of tensors. The cache
    remembers under a hash of these values that the checks have passed."""
    vectors = stored.vectors
    small = [stored.values, stored.count, stored.component, stored.cutoff, stored.stamp]
    given = (None, None) if edges is None else edges[:2]
    names: list[Hashable]
    if edges is not None and edges.name:
        names = [digest(*small), edges.name]
    else:  # Both are hashed in one call, so that the host waits only once for a GPU.
        names = fingerprints([small, given], vectors.device)
    of_basis, of_edges = names

    def make() -> Layout:
        values, count, component, cutoff, stamp = to_host(*small)
        on_host = stored._replace(
            values=values, count=count, component=component, cutoff=cutoff, stamp=stamp
        )
        verify.check_options(on_host, k, normalization)
        return make_layout(on_host, k, vectors.device)

    def check_edges() -> bool:
        verify.check_edges(stored, *given)
        return True

    fields = tuple(map(type, stored))  # This records which optional fields are None.
    name = (
        of_basis,
        fields,
        stored.is_view,
        vectors.shape,
        vectors.dtype,
        vectors.device,
    )
    layout = basis_cache.remember('layout', (name, k, normalization), make)
    if normalization != verify.ANY_GRAPH:
        basis_cache.remember('checked', (name, of_edges), check_edges)
    return layout


@torch.compiler.disable(reason='The number of modes depends on the data.')
def all_modes(
    basis: BasisDict,
    x: OptTensor = None,
    dtype: Optional[torch.dtype] = None,
    as_table: bool = False,
) -> AnyBasis:
    """Returns all modes of a basis, for the public functions, which see no edges. ``x``
    is the signal ``[..., N, F]`` that will be analysed, if there is one. A caller that
    needs one slot for each mode sets ``as_table``, and may then use no eigenvalue."""
    if is_exporting_onnx():
        raise ValueError(
            'Layers export to ONNX, but the functions of a basis do not. Call them '
            'outside the model, and pass it their results.'
        )
    vectors = read_basis(basis).vectors
    if as_table and follows_positions(read_basis(basis)):
        basis = with_constant_values(basis)
    if x is None:
        # A view of some nodes has a 'frame', which filters use in place of the
        # eigenvectors. A caller without a signal is no filter, and wants the true ones.
        x, basis = vectors, {key: t for key, t in basis.items() if key != 'frame'}
    k, dtype = int(vectors.size(1)), dtype or vectors.dtype
    request = Request(k, verify.ANY_GRAPH, dtype, x.dim() - 2, x.size(-1))
    return get_basis(x, None, basis, request)


def component_modes(
    basis: BasisDict, component: Optional[int], k: int, normalization: Optional[str]
) -> Modes:
    """Returns one component's modes, as a layer with this ``k`` and ``normalization``
    would use them. By default the component is the largest."""
    stored = read_basis(basis)
    verify.check_options(stored, k, normalization)
    modes = make_layout(stored, k, stored.vectors.device).modes
    if follows_positions(stored):
        owner, column = modes.slot // k, modes.slot % k
        values = shared_values(stored)
        tops = band_tops(stored, values, modes, k)
        modes = modes._replace(value=values[owner, column], band_top=tops)
    chosen = modes.slot // k == stored.choose_component(component)
    return Modes(*(field[chosen] for field in modes))
