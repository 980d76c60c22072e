"""The harmonic extension on a batch of shapes, with its derivatives.

Each shape has a ``DirichletProblem`` of its own in the memory cache, so a reshuffled
batch needs no new factorisation. The solves run on the host, in float64.

The extension ``u = H x`` is linear in ``x``. It depends on the positions through the
stiffness matrix. If that is ``L`` at the present positions and ``L + dL`` at others,
the extension there is exactly ``u - S dL u``, where ``S`` solves with ``L + dL`` on the
free vertices. We compute that expression with a ``dL`` that is zero, but whose
derivatives autograd knows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Optional

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from ..basis.cache import basis_cache, digest, fingerprints
from ..basis.layout import starts
from ..basis.stamp import read_stamp
from ..basis.stored import StoredBasis
from ..devices import from_host, to_host
from ..tracing import LinearMap, as_constant, varies, without_autocast
from .copies import first_copies
from .dirichlet import DirichletProblem
from .elements import linear_elements
from .shape import read_shape


class _Part(NamedTuple):
    """A shape of the batch that has fixed vertices."""

    rows: slice
    problem: DirichletProblem


@torch.compiler.disable(reason='It solves a sparse system on the host.')
def extend_fixed_rows(x: Tensor, data: Any, stored: StoredBasis) -> Tensor:
    """Returns the harmonic extension of the fixed rows of ``x``, which has its nodes in
    the first dimension. It is zero on a component without a fixed vertex.

    The caller must have checked that ``stored`` is the basis of the shape in ``data``,
    and that ``stored.fixed`` is not ``None``.
    """
    pos, fixed = getattr(data, 'pos', None), stored.fixed
    assert fixed is not None
    name = 'face' if getattr(data, 'tetra', None) is None else 'tetra'
    cell = getattr(data, name, None)
    parts = as_constant(_find_parts, pos, cell, name, stored)
    out = LinearMap.apply(x, partial(_extend, parts), False)
    if parts and isinstance(pos, Tensor) and varies(pos):
        out = out - _change(out, pos, parts).to(out.dtype)
    # Copies of a fixed vertex act through their mean, but each keeps its own value.
    return torch.where(fixed.view(-1, *[1] * (x.dim() - 1)), x, out)


def _find_parts(pos: Any, cell: Any, name: str, stored: StoredBasis) -> list[_Part]:
    """Returns the problems of a batch. If the whole batch is known, the host gets only
    a hash from the device."""
    device = stored.vectors.device
    pos, cell = (
        t if t is None else torch.as_tensor(t, device=device) for t in (pos, cell)
    )
    # The distances mark the fixed vertices and the copies.
    tensors = pos, cell, stored.distances, stored.mass, stored.stamp

    def make() -> list[_Part]:
        found = iter(to_host(*(t for t in tensors if t is not None)))
        pos, cell, distances, mass, stamp = (
            t if t is None else next(found) for t in tensors
        )
        on_host = stored._replace(distances=distances, mass=mass, stamp=stamp)
        return _split(Data(pos=pos, **{name: cell}), on_host)

    return basis_cache.remember('parts', fingerprints([tensors], device)[0], make)


def _split(data: Data, stored: Any) -> list[_Part]:
    """Cuts a batch on the host into its shapes, and factorises those that are new."""
    fixed, stamp = stored.fixed.numpy(), read_stamp(stored.stamp)
    if not fixed.any():
        return []
    shape = None if data.pos is None else read_shape(data)
    # Only a point cloud has no cells, and so a checksum of 0.
    if shape is None or (shape.cell is None and stamp.checksum.any()):
        raise ValueError(
            'Values on fixed vertices are carried inside on the mesh itself, but its '
            "'pos' or its cells were deleted. Keep 'pos', and 'face' or 'tetra': give "
            "'FaceToEdge' remove_faces=False."
        )
    first, parts = starts(stamp.nodes), []
    copies: list[np.ndarray] = []  # Only a new shape needs these.

    def make(rows: slice, cell: Optional[np.ndarray]) -> DirichletProblem:
        copies[:] = copies or [first_copies(shape, stored)]
        own = shape._replace(pos=shape.pos[rows], cell=cell)
        mass = stored.mass[rows].numpy(force=True)
        return DirichletProblem(own, copies[0][rows] - rows.start, fixed[rows], mass)

    for start, size, cell in zip(first, stamp.nodes, _cells(shape.cell, first)):
        rows = slice(start, start + size)
        if fixed[rows].any():
            key = digest(
                *(table[rows] for table in (data.pos, stored.distances, stored.mass)),
                None if cell is None else torch.from_numpy(cell),
            )
            problem = basis_cache.remember('dirichlet', key, partial(make, rows, cell))
            parts.append(_Part(rows, problem))
    return parts


def _cells(cell: Optional[np.ndarray], first: np.ndarray) -> list[Any]:
    """Returns the cells of each shape, whose vertices start at these rows, with the
    vertices numbered from 0."""
    if cell is None:
        return [None] * len(first)
    owner = first.searchsorted(cell[:, 0], side='right') - 1
    ends = np.bincount(owner, minlength=len(first)).cumsum()
    own = np.split(cell.take(owner.argsort(kind='stable'), axis=0), ends)
    return [cells - start for cells, start in zip(own, first)]


def _on_host(parts: list[_Part], x: Tensor, apply: Callable[..., np.ndarray]) -> Tensor:
    """Applies a method of each shape's problem to that shape's rows of ``x``."""
    if not parts or x.numel() == 0:
        return torch.zeros_like(x)
    columns = x.detach().reshape(len(x), -1).cpu().double().numpy()
    out = np.zeros(columns.shape, np.float64 if x.itemsize == 8 else np.float32)
    for rows, problem in parts:
        out[rows] = apply(problem, columns[rows])
    return from_host(out.reshape(x.shape), x.device).to(x.dtype)


def _extend(parts: list[_Part], x: Tensor, transposed: bool) -> Tensor:
    return _on_host(parts, x, partial(DirichletProblem.extend, transposed=transposed))


def _change(u: Tensor, pos: Tensor, parts: list[_Part]) -> Tensor:
    """Returns ``S dL u``, which is zero, with its derivatives by the positions."""
    cells = [part.problem.cell for part in parts]
    if any(cell is None for cell in cells):
        raise ValueError(
            "'pos' requires grad, but the Laplacian of a point cloud or of "
            "delaunay=True has no derivative by it. Use a mesh with 'face' or 'tetra', "
            "and leave out 'delaunay'."
        )
    joined = np.concatenate([c + part.rows.start for c, part in zip(cells, parts)])
    cell = from_host(joined, u.device)
    solid = torch.ones(len(cell), dtype=torch.bool, device=u.device)
    size, hats = linear_elements(pos, cell.t(), torch.float64, solid)
    local = size[:, None, None] * hats @ hats.mT  # This is each cell's term of L.
    solve = partial(_on_host, parts, apply=DirichletProblem.solve)
    return _Solve.apply(_times(local - local.detach(), cell, u), local, cell, solve)


def _at_corners(u: Tensor, cell: Tensor) -> Tensor:
    """Returns a signal ``[N, ...]`` as ``[T, corners, columns]``, in float64."""
    return u.unsqueeze(-1).flatten(1).double()[cell]


def _times(local: Tensor, cell: Tensor, u: Tensor) -> Tensor:
    """Multiplies ``u`` by the sum of the cells' matrices ``[T, corners, corners]``."""
    with without_autocast(u):
        terms = (local @ _at_corners(u, cell)).flatten(0, 1)
    out = terms.new_zeros(len(u), terms.size(1)).index_add(0, cell.flatten(), terms)
    return out.reshape(u.shape)


class _Solve(torch.autograd.Function):
    """Applies ``S``, as a function of the source and of the cells' matrices ``local``.
    Its derivative is ``dS = -S dL S``, which calls it again, and so has all orders."""

    @staticmethod
    def forward(source: Tensor, local: Tensor, cell: Tensor, solve: Any) -> Tensor:
        return solve(source)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        _, local, cell, ctx.solve = inputs
        ctx.save_for_forward(output, local, cell)
        ctx.save_for_backward(output, local, cell)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        out, local, cell = ctx.saved_tensors
        adjoint = _Solve.apply(grad, local, cell, ctx.solve)
        by_local = -_at_corners(adjoint, cell) @ _at_corners(out, cell).mT
        return adjoint, by_local, None, None

    @staticmethod
    def jvp(ctx: Any, source: Tensor, change: Tensor, *_: Any) -> Tensor:
        out, local, cell = ctx.saved_tensors
        return _Solve.apply(source - _times(change, cell, out), local, cell, ctx.solve)

    @staticmethod
    def vmap(info: Any, dims: tuple, source: Tensor, *rest: Any) -> tuple:
        return _Solve.apply(source.movedim(dims[0], 1), *rest), 1
