"""The base class of the Laplacians of shapes.

A shape's modes solve ``L v = λ M v``. The stiffness matrix L plays the part of a
graph's Laplacian, and the mass matrix M weights the vertices by area or volume. M is
*lumped* if it is diagonal.

A subclass only assembles L and M. This class leaves out the fixed vertices, poses the
eigenproblems, and adds to the solved modes what a shape's basis stores beside them: the
mass, the gradients and the normals.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Optional, TypeVar

import numpy as np
import torch
import xxhash

from ..basis.stamp import make_stamp
from ..basis.stored import StoredBasis, read_basis
from ..inputs.components import Component, components
from ..inputs.graph import Graph
from ..laplacians.laplacian import Kind, Laplacian
from ..solve.problem import Problem
from ..solve.ties import whole_eigenspaces
from .cells import Cells
from .domain import Domain
from .gradients import cloud_gradients, mesh_gradients, mesh_normals
from .pattern import Pattern, find_pattern
from .shape import chunks, norm

Arrays = dict[str, np.ndarray]
T = TypeVar('T')

# Every shape's basis has these keys after the common ones. Exported programs depend on
# their order.
_ADDED_KEYS = ('mass', 'gradients', 'normals')


class lazy(Generic[T]):
    """A property that is computed once. It replaces ``cached_property``, which takes a
    lock before Python 3.12. If a data loader forked a worker while that lock was held,
    the worker would wait for it for ever."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self.make = make

    def __get__(self, owner: Any, _: Any = None) -> T:
        if owner is None:
            return self  # type: ignore[return-value]
        return vars(owner).setdefault(self.make.__name__, self.make(owner))


class Assembled(NamedTuple):
    """The stiffness matrix L and the lumped mass, before any vertex is fixed."""

    # The entries of L off its diagonal. The diagonal follows, as L's rows sum to zero.
    graph: Graph
    mass: np.ndarray  # Each vertex's area or volume, or zero if it is in no cell.


class Free(NamedTuple):
    """The matrices as they are solved, with the fixed vertices cut off."""

    # The entries of L between free vertices, or None once their memory was released.
    graph: Optional[Graph]
    diagonal: np.ndarray  # The diagonal of L.
    mass: np.ndarray  # The lumped mass, also of the fixed vertices.
    held: np.ndarray  # The mask of the vertices with an edge to or from a fixed vertex.
    # The number of the shape's components and each vertex's, if any vertex is fixed.
    components: Optional[tuple[int, np.ndarray]]


class SurfaceLaplacian(Laplacian):
    """The problem ``L v = λ M v`` on any shape, with ``v = 0`` on the fixed vertices.
    The matrices are assembled only on first use, so a basis that is found in a cache
    does not need them."""

    kind = Kind.SURFACE
    name: str  # It tells the subclasses apart in cache keys, so it must not change.

    def __init__(self, domain: Domain) -> None:
        self.domain, self.shape = domain, domain.shape

    @abstractmethod
    def assemble(self) -> Assembled:
        """Returns the matrices of all vertices, whether they are fixed or free."""

    @property
    def cells(self) -> Cells:
        """The measured cells of a mesh, whose periodic sides are still apart."""
        assert self.domain.cells is not None
        return self.domain.cells

    @lazy
    def pattern(self) -> Pattern:
        """The sides of the cells, between the solved vertices."""
        cell, joined, n = self.cells.cell, self.domain.joined, len(self.domain.fixed)
        cell = cell if n == len(joined) else joined[cell]
        return find_pattern(cell, self.cells.solid, n)

    def whole(self) -> Assembled:
        """Returns L and M on all vertices. One without an edge gets no mass."""
        graph, mass = self.assemble()
        return Assembled(graph, mass * (np.diff(graph.rowptr()) > 0))

    @lazy
    def free(self) -> Free:
        fixed, (graph, mass) = self.domain.fixed, self.whole()
        diagonal, held = -graph.degree(), np.zeros(len(fixed), dtype=bool)
        if not fixed.any():
            return Free(graph, diagonal, mass, held, None)
        if not mass[~fixed].any():
            raise ValueError(
                "'dirichlet' fixes every vertex, so there are no modes. Refine the "
                "mesh, fix fewer vertices, or join its cells with 'weld=True'."
            )
        is_cut, whole = fixed[graph.row] | fixed[graph.col], components(graph)
        held[graph.row[is_cut]] = True
        return Free(graph.select(~is_cut), diagonal, mass, held, whole)

    @property
    def graph(self) -> Graph:  # type: ignore[override]
        """The entries of L between free vertices. Fixed vertices are isolated in it."""
        while (graph := self.free.graph) is None:
            del self.free  # It is then assembled again.
        return graph

    def key(self, k: int, dtype: torch.dtype) -> str:
        pos, cell, eps = self.shape
        name = self.name + ' volume' * self.shape.is_volume + self.domain.digest()
        state = xxhash.xxh3_128(repr((name, len(pos), eps, k, dtype.itemsize)).encode())
        state.update(pos.tobytes())
        if cell is not None:
            for rows in chunks(len(cell)):
                state.update(cell[rows].tobytes())
        return state.hexdigest()

    def checksum(self) -> int:
        return self.domain.checksum

    def was_solved_wrongly(self, version: int) -> bool:
        """Release 0.2 left out every triangle that was no higher than the rounding of
        the positions, within two limits. That included sound boundary layers."""
        pos, cell, _ = self.shape
        if version > 2 or cell is None:
            return False
        side = pos[np.roll(cell, 1, axis=1)] - pos[cell]
        longest = norm(side).max(axis=1)
        least_height = np.clip(self.shape.rounding(), 1e-7 * longest, 1e-3 * longest)
        kept = norm(np.cross(side[:, 0], side[:, 1])) > least_height * longest
        return bool((kept != self.cells.solid).any())

    def problem(self, component: Component) -> Problem:
        _, nodes, graph = component
        # A constant is a mode of eigenvalue 0, unless the component borders on a fixed
        # vertex, where every mode must be zero.
        null = None if self.free.held[nodes].any() else np.ones(len(nodes))
        diagonal = self.free.diagonal[nodes]
        # The solver needs the memory, and each component has its own entries by now.
        self.free = self.free._replace(graph=None)
        return Problem.generalised(graph, diagonal, self.mass(nodes), null)

    def mass(self, nodes: np.ndarray) -> np.ndarray:
        """Returns M on one component of ``graph``. A vector stands for a diagonal."""
        return self.free.mass[nodes]

    def isolated(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A free vertex whose neighbours are all fixed has one mode. A fixed vertex, or
        one without mass, has none."""
        free = (self.free.mass[nodes] > 0) & ~self.domain.fixed[nodes]
        return self.free.diagonal[nodes] * free, self.own_mass()[nodes] * free

    def own_mass(self) -> np.ndarray:
        """Returns the diagonal of M."""
        return self.free.mass

    def complete(self, basis: Arrays) -> Arrays:
        """Adds the mass, the gradients and the normals. Each of the user's vertices
        gets the row of the solved vertex that it was welded or joined into."""
        solved = read_basis({key: torch.from_numpy(a) for key, a in basis.items()})
        if self.free.components is not None:
            solved = _merged(solved, *self.free.components)
        vectors, component = solved.vectors.numpy(), solved.component.numpy()
        gradients, normals = self._gradients_and_normals(vectors, component)
        rows = {
            'vectors': vectors,
            'component': component,
            'gradients': gradients,
            'normals': normals.astype(vectors.dtype),
        }
        masses, vertex = self.stored_mass(vectors), self.domain.vertex
        if len(vertex) > len(vectors):
            # The copies of a vertex share its mass, so that V' M V stays the identity.
            copies = np.bincount(vertex).astype(vectors.dtype)
            masses = {key: (a.T / copies).T[vertex] for key, a in masses.items()}
            rows = {key: a[vertex] for key, a in rows.items()}
        sizes = len(vertex), len(solved.count)
        others = {
            'values': solved.values.numpy(),
            'count': solved.count.numpy(),
            'cutoff': solved.cutoff.numpy(),
            'stamp': make_stamp(*sizes, self.kind, self.flags, self.checksum()),
        }
        # These placeholders only set the order of the keys.
        added: dict[str, Any] = dict.fromkeys(_ADDED_KEYS)
        return basis | added | rows | masses | others

    def stored_mass(self, vectors: np.ndarray) -> Arrays:
        """Returns the keys and arrays by which a basis of these modes stores M."""
        return {'mass': self.free.mass.astype(vectors.dtype)}

    def _gradients_and_normals(
        self, vectors: np.ndarray, component: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        pos = self.shape.pos
        if self.shape.cell is None:  # A cloud has no orientation, and so no normals.
            return cloud_gradients(pos, component, vectors), np.zeros_like(pos)
        mesh = self.cells, self.pattern
        return mesh_gradients(*mesh, vectors), mesh_normals(*mesh)


def _merged(
    pieces: StoredBasis, num_components: int, component: np.ndarray
) -> StoredBasis:
    """Returns the basis of the shape's components, given that of their pieces.

    Fixed vertices may cut the free vertices of a component into pieces, which are
    solved one by one. A component's modes are the lowest among those of all its pieces.
    """
    vectors, piece_of = pieces.vectors.numpy(), pieces.component.numpy()
    piece_values, piece_count, piece_cutoff = (
        tensor.numpy() for tensor in (pieces.values, pieces.count, pieces.cutoff)
    )
    k, real = piece_values.shape[1], piece_values.dtype
    values = np.zeros((num_components, k), real)
    count, cutoff = np.zeros(num_components, np.int64), np.zeros(num_components, real)
    members = np.split(component.argsort(), np.bincount(component).cumsum())
    for c in np.unique(component[piece_count[piece_of] > 0]):
        # List the modes of the component's pieces, each by its piece and its ordinal.
        piece = piece_of[members[c]]
        own = np.unique(piece)
        owner, ordinal = np.nonzero(np.arange(k) < piece_count[own, None])
        found, dropped = piece_values[own[owner], ordinal], piece_cutoff[own]

        # The list is complete only below the lowest eigenvalue that a piece dropped.
        limit = dropped[dropped > 0].min(initial=np.inf)
        order = found.argsort(kind='stable')[: np.count_nonzero(found < limit)]
        lowest, kept = np.append(found[order], limit), min(k, len(order))
        # If any mode is left out, the kept ones must end with a whole eigenspace.
        if lowest[kept] < np.inf:
            kept = int(whole_eigenspaces(lowest, kept))
            cutoff[c] = lowest[kept]

        order = order[:kept]
        values[c, :kept], count[c] = found[order], kept

        # Each kept mode is zero outside its own piece. The rows of a piece need not
        # change if all its modes keep their columns, as those of a large piece may.
        column = np.full(len(found), -1)
        column[order] = np.arange(kept)
        moved = members[c][np.isin(piece, own[owner[column != ordinal]])]
        mine = piece_of[moved, None] == own[owner[order]]
        rows = np.zeros((len(moved), k), real)
        rows[:, :kept] = np.where(mine, vectors[moved[:, None], ordinal[order]], 0)
        vectors[moved] = rows  # This array shares its memory with 'pieces'.
    return pieces._replace(
        values=torch.from_numpy(values),
        count=torch.from_numpy(count),
        cutoff=torch.from_numpy(cutoff),
        component=torch.from_numpy(component),
    )
