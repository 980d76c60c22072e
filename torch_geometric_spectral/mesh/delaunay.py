"""The intrinsic Delaunay Laplacians of meshes and point clouds.

They are those of Sharp and Crane, "A Laplacian for Nonmanifold Triangle Meshes" (2020).
Edges are flipped within the surface until no cotangent weight is negative. "The
library" in this file is their ``robust_laplacian``, which does that work.
"""

from collections.abc import Iterator
from types import ModuleType

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components

from ..inputs.components import components
from ..inputs.graph import Graph
from ..laplacians.matrix import mirrored
from .laplacian import Assembled, SurfaceLaplacian
from .matching import facets_at, match_facets
from .sampling import NEIGHBOURS
from .search import point_tree
from .shape import norm

# A cloud is cut into pieces, until no point is farther from its piece's centre than
# this many times the distance to its own farthest neighbour.
_PATCH = 5
# Where the points form a regular lattice, the diagonals of its rectangles have weights
# of nearly zero. A weight counts as nearly zero below _VANISHING times the mean weight.
# Points count as a lattice if the share of such weights is above _LATTICE.
_LATTICE, _VANISHING = 0.1, 0.02
# A lattice's points are moved by this fraction of the distance to their nearest point.
_NUDGE = 0.08
_NO_SURFACE = (
    'The points span no surface: there are fewer than three distinct ones, or they '
    "lie along a line. For a curve, add edges and use 'AddLaplacianEigenbasis'."
)


class DelaunayLaplacian(SurfaceLaplacian):
    """The Laplacian of a mesh. The library is given only the faces that have an area,
    and their vertices."""

    name = 'delaunay'

    def assemble(self) -> Assembled:
        solid = self.cells.cell[self.cells.solid]
        used, face = np.unique(solid, return_inverse=True)
        pos, scale = _normalised(self.shape.pos[used])
        stiffness, mass = _library().mesh_laplacian(pos, face.reshape(-1, 3))
        half, n = scipy.sparse.triu(stiffness, k=1), len(self.shape.pos)
        ends = used[half.row], used[half.col]
        graph = mirrored(scipy.sparse.csr_array((half.data, ends), shape=(n, n)))
        if self.domain.fixed.any():
            self._check_fixed_sides(graph)
        return Assembled(graph, np.bincount(used, mass.diagonal() * scale**2, n))

    def _check_fixed_sides(self, graph: Graph) -> None:
        """Refuses a mesh in which the library has flipped a fixed side of the boundary.
        That side is then no edge any more, so the modes would not be zero along it."""
        outer = facets_at(self.cells.cell, match_facets(self.cells).outer)
        held = outer[self.domain.fixed[outer].all(axis=1)]
        if len(held) > 0 and not graph.to_scipy()[held[:, 0], held[:, 1]].all():
            raise ValueError(
                "'delaunay' would flip fixed sides of the boundary that lie opposite "
                "obtuse angles, and so set them free. Leave out 'delaunay', or split "
                'those sides.'
            )


class CloudLaplacian(SurfaceLaplacian):
    """The Laplacian of a cloud of distinct points.

    Version 1.1 of the library computes the centre of each point's neighbourhood with an
    error, which moves that centre 1/31 of the way to the origin. That tilts the normal
    of a neighbourhood which is small or far from the origin. So the library is given
    the cloud in small patches, each centred on the origin, and each patch supplies the
    matrix's rows for its own points.
    """

    name = 'cloud by patches'

    def assemble(self) -> Assembled:
        # The library breaks ties between neighbours by their order. Sorting the points
        # makes the result independent of the order in which they were given.
        n, order = len(self.shape.pos), np.lexsort(self.shape.pos.T)
        if n < 3:
            raise ValueError(_NO_SURFACE)
        pos, mass, entries = self.shape.pos[order], np.zeros(n), []
        distance, near, links = _nearest(pos)
        # Outliers are left out. Points form a group if each can be reached from each
        # other one by steps from a point to one of its neighbours. A group with too few
        # points to fill one neighbourhood consists of outliers.
        group = connected_components(links, connection='strong')[1]
        if not (inside := np.bincount(group)[group] >= near.shape[1]).all():
            order, pos = order[inside], pos[inside]
            distance, near, links = _nearest(pos)
        # Column 0 of 'near' is the point itself, so these are its six nearest points.
        nudge = _nudges(pos, near[:, 1:7], distance[:, 1])
        for own, patch in _patches(pos, near, links + links.T, distance[:, -1]):
            places = patch.searchsorted(own)
            points = pos[patch] - pos[own].mean(axis=0)
            rows, areas = _rows(points, places)
            weights = np.abs(rows.data)
            if rows.nnz and np.mean(weights < _VANISHING * weights.mean()) > _LATTICE:
                # On a lattice both diagonals of a rectangle are equally good. Its
                # corners would choose differently, and their triangles would overlap.
                # Nudging the points breaks the tie, and the mean over two opposite
                # nudges cancels the error that this makes.
                both = (_rows(points + s * nudge[patch], places) for s in (1, -1))
                rows, areas = ((a + b) / 2 for a, b in zip(*both))
            rows, mass[order[own]] = rows.tocoo(), areas
            entries.append((rows.data, order[own[rows.row]], order[patch[rows.col]]))
        values, row, col = map(np.concatenate, zip(*entries))
        # A point without mass is in no triangle, so no other point may link to it.
        values *= (mass[row] > 0) & (mass[col] > 0)
        if not values.any():
            raise ValueError(_NO_SURFACE)
        # The rows of an edge's two ends may disagree, so the edge gets their mean.
        half = scipy.sparse.csr_array((values / 2, (row, col)), shape=(n, n))
        return Assembled(_calibrated(mirrored(half), mass, self.shape.pos), mass)


def _calibrated(graph: Graph, mass: np.ndarray, pos: np.ndarray) -> Graph:
    """Returns the graph with each component's weights scaled to the right total.

    On any surface, the Dirichlet energy of the coordinates is twice the area. Here that
    energy is the sum over the edges of the weight times the squared length. On random
    points the library's weights fall 4% short of this at any density, and without the
    scaling every eigenvalue would be 4% too low.
    """
    _, row, col, entries = graph
    component = components(graph)[1]
    own = component[row]
    energy = np.bincount(own, -entries * norm(pos[row] - pos[col]) ** 2) / 2
    return graph._replace(
        weight=entries * 2 * np.bincount(component, mass)[own] / energy[own]
    )


def _nearest(pos: np.ndarray) -> tuple[np.ndarray, np.ndarray, scipy.sparse.csr_array]:
    """Returns the distances to each point's neighbours, their ids, and the directed
    adjacency matrix of those links. Each point is its own first neighbour."""
    distance, near = point_tree(pos).query(pos, min(NEIGHBOURS + 1, len(pos)))
    starts = np.arange(len(near) + 1) * near.shape[1]
    entries = np.ones(near.size, dtype=bool), near.flatten(), starts
    return distance, near, scipy.sparse.csr_array(entries)


def _patches(
    pos: np.ndarray, near: np.ndarray, links: scipy.sparse.csr_array, reach: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Halves the cloud across its longest axis until the pieces are small. For each
    piece it yields the ids of its own points, and those of its *patch*. The patch adds
    their neighbours and the neighbours of those, on which the piece's rows of L depend.
    ``reach`` is each point's distance to its farthest neighbour."""
    pieces = [np.arange(len(pos))]
    while pieces:
        own = pieces.pop()
        points = pos[own] - pos[own[0]]
        points -= points.mean(axis=0)
        if (norm(points) <= _PATCH * reach[own]).all():
            yield own, np.unique(near[np.unique(links[own].indices)])
        else:
            side = points @ np.linalg.eigh(points.T @ points)[1][:, -1] > 0
            pieces += [own[side], own[~side]]


def _rows(
    points: np.ndarray, own: np.ndarray
) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Returns the rows of L for the ``own`` points of a patch, without the diagonal,
    and their masses. A point that is in no triangle has neither."""
    scale, n = float(np.abs(points).max()), len(points)
    try:
        stiffness, mass = _library().point_cloud_laplacian(
            points / scale, n_neighbors=min(NEIGHBOURS, n - 1)
        )
    except RuntimeError:  # The library found no triangle at all.
        return scipy.sparse.csr_array((len(own), n)), np.zeros(len(own))
    half = scipy.sparse.triu(stiffness, k=1)
    rows = scipy.sparse.csr_array(half + half.T)[own]
    return rows, mass.diagonal()[own] * scale**2 * (np.diff(rows.indptr) > 0)


def _nudges(pos: np.ndarray, near: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """Returns a short step for each point, in a random direction along the surface. The
    seed is fixed, so that a cloud always gets the same Laplacian."""
    mix = np.random.default_rng(0).normal(size=near.shape)
    step = np.einsum('nk,nkd->nd', mix, pos[near] - pos[:, None])
    return step * (_NUDGE * nearest / norm(step))[:, None]


def _library() -> ModuleType:
    """Imports the library, which is an optional dependency."""
    try:
        import robust_laplacian
    except ImportError as error:
        raise ImportError(
            "Point clouds and 'delaunay=True' need robust_laplacian. Install it, or "
            "this package's 'mesh' extra."
        ) from error
    return robust_laplacian


def _normalised(pos: np.ndarray) -> tuple[np.ndarray, float]:
    """Returns the points centred and scaled to size 1, and their former scale. L
    depends on neither place nor scale, but the library's tolerances may."""
    pos = pos - pos.mean(axis=0)
    scale = float(np.abs(pos).max())
    return pos / scale, scale
