"""Ties the basis of a mesh to its positions, for autograd.

The forward pass only returns the solved basis. The backward pass takes three steps.

1. The mass, the duals, the gradients and the normals are explicit functions of the
   cells and of the modes. ``geometry.py`` passes their gradients on to both. This
   leaves a gradient ``r_j`` to each mode ``v_j``.
2. The modes solve ``L v = λ M v`` with ``v' M v = 1``. So the formulas of
   ``perturbation.py`` hold with ``dL - λ_j dM`` in place of ``dL``, and ``dv_j`` has
   the further term ``-v_j (v_j' dM v_j) / 2``. With the same vectors ``z_j``, the
   gradient to ``L`` is ``Σ_j z_j v_j'``, and that to ``M`` is
   ``-Σ_j (λ_j z_j + V V' r_j / 2) v_j'``.
3. ``geometry.py`` takes these two gradients to the positions.

A response is not known here, so tied modes cannot get its divided difference as they do
for edge weights. ``basis/derivative.py`` explains what stands in for it.
"""

from collections.abc import Callable, Iterator
from typing import Any, Optional

import numpy as np
import torch
from torch import Tensor

from ..basis.derivative import tied_groups
from ..basis.stored import BasisDict, StoredBasis, read_basis
from ..inputs.components import Component, split
from ..inputs.graph import Graph
from ..mesh.cotangent import CotangentLaplacian
from ..mesh.laplacian import SurfaceLaplacian
from ..tracing import in_func_transform, varies
from .backward import is_plain_backward
from .eigenpairs import Eigenpairs, solve_with_spare
from .geometry import ShapeGradient
from .perturbation import above_band, top_modes

# The gradients to tied eigenvalues count as equal if they differ by less than this
# share of the largest, each being multiplied by its eigenvalue.
_EQUAL = 1e-3


def tie_to_positions(
    solve: Callable[[], BasisDict], pos: Tensor, laplacian: SurfaceLaplacian
) -> BasisDict:
    """Returns the basis of this Laplacian, which ``solve`` finds, made to pass its
    gradient on to ``pos``. Any refusal comes before the solve."""
    if not varies(pos):
        return solve()
    if not isinstance(laplacian, CotangentLaplacian):
        raise ValueError(
            "'pos' requires grad, but the basis of a point cloud or of delaunay=True "
            'has no derivative by it, since its triangles jump as the points move. Use '
            "a mesh with 'face' or 'tetra', and leave out 'delaunay'. If you need no "
            "derivative by the shape, make 'pos' without 'requires_grad'."
        )
    if in_func_transform() or not pos.requires_grad:
        _refuse()
    basis = solve()
    keys = [key for key, tensor in basis.items() if tensor.is_floating_point()]
    return basis | dict(zip(keys, _Tie.apply(pos, basis, keys, laplacian)))


def _refuse(*_: Any, **__: Any) -> Any:
    raise ValueError(
        "An eigenbasis gives 'pos' only first derivatives, from a plain 'backward' or "
        "'autograd.grad': none with 'create_graph=True' or 'vectorize=True', in "
        "forward mode or through 'torch.func'. Use a plain call. Finite differences "
        'of its gradient give second derivatives.'
    )


class _Tie(torch.autograd.Function):
    """The basis's tensors of real numbers, as a function of the positions."""

    @staticmethod
    def forward(
        ctx: Any, pos: Tensor, basis: BasisDict, keys: list[str], laplacian: Any
    ) -> tuple[Tensor, ...]:
        tensors = tuple(basis[key].detach() for key in keys)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(pos.new_empty(0, pos.size(1)), *tensors)
        ctx.integers = {key: t for key, t in basis.items() if key not in keys}
        ctx.keys, ctx.laplacian = keys, laplacian
        return tensors

    jvp = staticmethod(_refuse)

    @staticmethod
    def backward(ctx: Any, *grads: Optional[Tensor]) -> tuple[Optional[Tensor], ...]:
        like, *tensors = ctx.saved_tensors
        given = {key: g for key, g in zip(ctx.keys, grads) if g is not None}
        if not is_plain_backward(*given.values()):
            _refuse()
        basis = ctx.integers | dict(zip(ctx.keys, tensors))
        stored = read_basis({key: t.detach().cpu() for key, t in basis.items()})
        with torch.autocast(like.device.type, enabled=False):
            grad = _shape_gradient(ctx.laplacian, stored, given, like.device)
        return grad[:, : like.size(1)].to(like), None, None, None


def _shape_gradient(
    laplacian: CotangentLaplacian,
    stored: StoredBasis,
    grads: BasisDict,
    device: torch.device,
) -> Tensor:
    """Returns the gradient ``[N, 3]`` to the positions, given those to the keys."""
    total = ShapeGradient(laplacian)
    values, count, cutoff = (
        t.double().numpy() for t in (stored.values, stored.count, stored.cutoff)
    )
    by_value, by_cutoff = (
        grads[key].cpu().double().numpy() if key in grads else np.zeros_like(like)
        for key, like in (('values', values), ('cutoff', cutoff))
    )
    # A zero stays zero, and a response may have an infinite slope there.
    by_value, by_cutoff = np.where(values, by_value, 0), np.where(cutoff, by_cutoff, 0)

    # Step 1. From here on, there is one row for each solved vertex.
    vectors = total.on_vertices(stored.vectors, 'mean')
    by_vector = total.add_explicit(vectors, grads).numpy()
    by_value = _shared_among_ties(by_value, values, has_vectors=bool(by_vector.any()))
    by_carrier = np.zeros(len(vectors))
    if (grad := grads.get('distances')) is not None:
        by_carrier = total.on_vertices(grad[:, 0], 'sum').numpy()
    if not any(g.any() for g in (by_vector, by_value, by_cutoff, by_carrier)):
        return total.total()

    # Step 2. No cell joins two components, so their factors can share columns.
    label = np.zeros(len(vectors), np.int64)
    label[laplacian.domain.vertex] = stored.component_ids()
    products = []
    for component in _free_components(laplacian, label):
        c, nodes, _ = component
        m = int(count[c])
        value, own, r = values[c, :m], vectors.numpy()[nodes, :m], by_vector[nodes, :m]
        overlap = own.T @ r
        carried = by_carrier[nodes] @ own / np.where(value > 0, value, np.inf)
        left = own @ _within_band(value, overlap, by_value[c, :m] + carried)
        top, by_top = own[:, :0], 0.0
        if cutoff[c] and (r.any() or by_cutoff[c]):
            problem = laplacian.problem(component)
            known = solve_with_spare(problem, m, stored.vectors.dtype, device)
            pairs = Eigenpairs(component, problem, known, m)
            # This solve has its own rounding errors, so the part of each r_j along the
            # stored modes is removed before it meets the dropped ones.
            mass, along = laplacian.mass(nodes), own @ overlap
            rest = r - (mass[:, None] * along if mass.ndim == 1 else mass @ along)
            left += above_band(pairs, rest, device) if r.any() else 0
            top, by_top = top_modes(pairs, by_cutoff[c])
        terms = [
            [left, by_top * top],
            [-(left * value + own @ overlap / 2), -cutoff[c] * by_top * top],
            [own, top],
        ]
        products.append((nodes, np.stack([np.hstack(row) for row in terms])))

    width = max((factors.shape[2] for _, factors in products), default=0)
    joined = np.zeros((3, len(vectors), width))
    for nodes, factors in products:
        joined[:, nodes, : factors.shape[2]] = factors
    total.add_products(*torch.from_numpy(joined))  # Step 3.
    return total.total()


def _free_components(laplacian: Any, label: np.ndarray) -> Iterator[Component]:
    """Yields the free vertices of each component. They may fall into several pieces,
    which share their component's band, and so are solved together here."""
    graph, n = laplacian.graph, len(label)
    free = ~laplacian.domain.fixed & (laplacian.free.mass > 0)
    has_edge = np.isin(label, label[graph.row])
    if has_edge.any():
        yield from split(graph, np.where(free & has_edge, label, n + np.arange(n)))
    for c in np.unique(label[free & ~has_edge]):
        (nodes,), none = np.nonzero(free & (label == c)), graph.row[:0]
        yield Component(c, nodes, Graph(len(nodes), none, none, graph.weight[:0]))


def _within_band(
    value: np.ndarray, overlap: np.ndarray, by_value: np.ndarray
) -> np.ndarray:
    """Returns the symmetric matrix of the ``z_j``'s coordinates along the kept modes,
    given ``overlap[i, j] = v_i' r_j``. Tied modes turn as if their gap were as large as
    their eigenvalue, which is how ``basis/derivative.py`` expects them to."""
    group, column = tied_groups(value), np.arange(len(value))
    as_if = np.sign(column - column[:, None]) * value
    gap = np.where(group == group[:, None], as_if, value - value[:, None])
    return (overlap - overlap.T) / np.where(gap, 2 * gap, np.inf) + np.diag(by_value)


def _shared_among_ties(
    by_value: np.ndarray, values: np.ndarray, has_vectors: bool
) -> np.ndarray:
    """Gives each of some tied eigenvalues the mean of their gradients. A repeated
    eigenvalue has no derivative, so we take that of the mean of its copies. But if the
    result also depends on the vectors, unequal gradients show that it does have a
    derivative, of which a part was lost."""
    rows = np.arange(len(values))[:, None] * values.shape[1]
    group = (rows + tied_groups(values)).ravel()
    mean = np.bincount(group, by_value.ravel())[group] / np.bincount(group)[group]
    mean = mean.reshape(values.shape)
    limit = _EQUAL * np.abs(by_value * values).max(axis=1, keepdims=True)
    if has_vectors and (np.abs(by_value - mean) * values > limit).any():
        raise ValueError(
            'Some eigenvalues of this shape are tied, and the result combines the '
            "basis's 'values' with its vectors by hand, which loses a part of the "
            "derivative by 'pos'. Write the filter with 'spectral_filter', "
            "'spectral_kernel' or 'spectral_diagonal'."
        )
    return mean
