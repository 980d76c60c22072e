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
from functools import cache, partial
from typing import Any, NamedTuple, Optional

import numpy as np
import torch
from torch import Tensor

from ..basis.cache import basis_cache, digest
from ..basis.layout import starts
from ..basis.stamp import read_stamp
from ..basis.stored import StoredBasis
from ..devices import from_host, to_host
from ..tracing import LinearMap, as_constant, varies, without_autocast
from .copies import first_copies
from .dirichlet import DirichletProblem
from .distances import has_fixed
from .eigenbasis import CheckedShape, check_shape
from .elements import linear_elements
from .shape import Shape, as_array, read_shape

_DELETED = (
    "Values on fixed vertices are carried inside on the mesh itself, but its 'pos' or "
    "its cells were deleted. Keep 'pos', and 'face' or 'tetra': give 'FaceToEdge' "
    'remove_faces=False.'
)


class _Part(NamedTuple):
    """A shape of the batch that has fixed vertices."""

    rows: slice
    problem: DirichletProblem


@torch.compiler.disable(reason='It solves a sparse system on the host.')
def extend_fixed_rows(
    x: Tensor, data: Any, stored: StoredBasis, checked: Optional[CheckedShape] = None
) -> Tensor:
    """Returns the harmonic extension of the fixed rows of ``x``, which has its nodes in
    the first dimension. It is zero on a component without a fixed vertex.

    ``stored.fixed`` must not be ``None``. ``checked`` is the result of ``check_shape``,
    if the caller has it. With that, the call waits once for a GPU, and only if any
    vertex is fixed.
    """
    fixed, distances, pos = stored.fixed, stored.distances, getattr(data, 'pos', None)
    assert fixed is not None and distances is not None and stored.mass is not None
    checked = checked or check_shape(data, stored)
    if not has_fixed(distances if checked is None else checked.distances):
        return torch.zeros_like(x)
    if pos is None:
        raise ValueError(_DELETED)
    batch = _Batch(checked or as_constant(_unchecked, read_shape(data), stored), stored)
    out = LinearMap.apply(x, batch.extend, False, stored.mass.detach())
    if isinstance(pos, Tensor) and varies(pos):
        out = out - _change(out, pos, batch).to(out.dtype)
    # Copies of a fixed vertex act through their mean, but each keeps its own value.
    return torch.where(fixed.view(-1, *[1] * (x.dim() - 1)), x, out)


def _unchecked(shape: Shape, stored: Any) -> CheckedShape:
    """Describes the shape of a view, which is not compared with its basis."""
    stamp, distances = to_host(stored.stamp, stored.distances.detach())
    arrays = (torch.from_numpy(a) for a in shape[:2] if a is not None)
    return CheckedShape(digest(*arrays, stamp, distances), shape, stamp, distances)


class _Batch:
    """The problems of all shapes in one call. They depend on the basis's mass too, and
    so are looked up in ``extend``, which brings it to the host with the signal."""

    parts: list[_Part]

    def __init__(self, checked: CheckedShape, stored: StoredBasis) -> None:
        self._name, self._shape, stamp, distances = checked
        self._stored = stored._replace(stamp=stamp, distances=distances)

    def extend(self, x: Tensor, transposed: bool, mass: Tensor) -> Tensor:
        on_host, mass = to_host(x.detach(), mass)
        split = partial(_split, self._shape, self._stored._replace(mass=mass))
        self.parts = basis_cache.remember('parts', (self._name, digest(mass)), split)
        method = partial(DirichletProblem.extend, transposed=transposed)
        return self._apply(method, on_host, x.device)

    def solve(self, source: Tensor) -> Tensor:
        return self._apply(DirichletProblem.solve, source.detach().cpu(), source.device)

    def _apply(self, method: Callable, x: Tensor, device: torch.device) -> Tensor:
        """Applies a method of each shape's problem to that shape's rows of ``x``."""
        columns = x.unsqueeze(-1).flatten(1).double().numpy()
        out = np.zeros(columns.shape, np.float64 if x.itemsize == 8 else np.float32)
        for rows, problem in self.parts if out.size > 0 else ():
            out[rows] = method(problem, columns[rows])
        return from_host(out.reshape(x.shape), device).to(x.dtype)


def _split(shape: Shape, stored: Any) -> list[_Part]:
    """Cuts a batch into its shapes, and factorises those that are new."""
    fixed, stamp = stored.fixed.numpy(), read_stamp(stored.stamp)
    if shape.cell is None and stamp.checksum.any():  # A cloud has a checksum of 0.
        raise ValueError(_DELETED)
    first, parts = starts(stamp.nodes), []
    copies = cache(lambda: first_copies(shape, stored))  # Only a new shape needs them.

    def make(rows: slice, own: Shape) -> DirichletProblem:
        mass = as_array(stored.mass[rows])
        return DirichletProblem(own, copies()[rows] - rows.start, fixed[rows], mass)

    for start, size, cell in zip(first, stamp.nodes, _cells(shape.cell, first)):
        rows = slice(start, start + size)
        if fixed[rows].any():
            own = shape._replace(pos=shape.pos[rows], cell=cell)
            arrays = (torch.from_numpy(a) for a in own[:2] if a is not None)
            key = digest(*arrays, stored.distances[rows], stored.mass[rows]), own.eps
            problem = basis_cache.remember('dirichlet', key, partial(make, rows, own))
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


def _change(u: Tensor, pos: Tensor, batch: _Batch) -> Tensor:
    """Returns ``S dL u``, which is zero, with its derivatives by the positions."""
    parts = batch.parts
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
    source = _times(local - local.detach(), cell, u)
    return _Solve.apply(source, local, cell, batch.solve)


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
