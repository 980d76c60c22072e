"""The graph in which a shape's vertices are clustered, and the areas of its nodes.

Clustering prefers to merge small areas. On a regular mesh most areas are equal, so the
rounding of the positions would decide, and a shifted, turned or rescaled copy would get
other clusters. The areas of such a shape are therefore rounded to coarse steps. Every
copy then gives the clustering the very same numbers, and the vertices' order breaks the
ties. A tolerance in each comparison would not do that: sums of areas come arbitrarily
close to each other, so some pair would always lie at the edge of the tolerance.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from ..basis.stored import StoredBasis
from ..inputs.graph import Graph
from ..laplacians.matrix import mirrored
from .search import point_tree
from .shape import Shape, as_array, norm, sides

_NEIGHBOURS = 8  # A point of a cloud may merge with this many of its nearest points.
# In a regular cloud it may also merge with any point whose distance is within this
# factor of the farthest of those, so that no tie between neighbours has to be broken.
_AS_NEAR = 1.03
# Sorted, the logarithms of N irregular areas lie about 1 / N apart. A shape is regular
# if a third of them are closer to the next one than this fraction of 1 / N.
_TIED = 0.02
# A regular shape's areas are rounded to so many steps for each doubling. With this
# number, the ratios that are common at the border of a grid, such as 1/2, 1/3, 5/6, √2
# and √3, all lie at least 0.9% from a value at which the rounding flips.
_STEPS = 4.86


class VertexGraph(NamedTuple):
    """Its nodes are the vertices, and all copies of a vertex are one node."""

    graph: Graph  # The vertices may merge along its edges, which all weigh 1.
    node: np.ndarray  # Each row's node.
    area: np.ndarray  # Each node's area or volume in any unit, or 0 if it has no mass.


def vertex_graph(shape: Shape, basis: StoredBasis, first: np.ndarray) -> VertexGraph:
    """Returns the graph of the cells' sides, or of a cloud's nearest neighbours. No
    edge joins two components. ``first`` has each row's first copy."""
    rows, node = np.unique(first, return_inverse=True)
    n, mass = len(rows), np.bincount(node, as_array(basis.mass))
    # The areas are measured here, and not taken from the basis. The mass of a Delaunay
    # Laplacian depends on how the diagonals of a grid's squares happened to be chosen.
    if shape.cell is None:
        area, ends = _cloud(shape.pos[rows])
    else:
        sizes = _sizes(shape).repeat(shape.cell.shape[1])
        area = np.bincount(node[shape.cell].ravel(), sizes, n)
        ends = sides(node[shape.cell])
    if _is_regular(area[mass > 0]):
        mass[mass > 0] = _rounded(area[mass > 0])

    component = basis.component_ids()[rows]
    joined = (component[ends[0]] == component[ends[1]]) & (ends[0] != ends[1])
    graph = mirrored(scipy.sparse.csr_array((joined, ends), (n, n)))
    return VertexGraph(graph._replace(weight=np.ones(len(graph.row))), node, mass)


def _sizes(shape: Shape) -> np.ndarray:
    """Returns twice each triangle's area, or six times each tetrahedron's volume."""
    assert shape.cell is not None
    origin, *others = (shape.pos[corner] for corner in shape.cell.T)
    normal = np.cross(others[0] - origin, others[1] - origin)
    if shape.is_volume:
        return np.abs(np.einsum('fd,fd->f', normal, others[2] - origin))
    return norm(normal)


def _cloud(pos: np.ndarray) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Returns a measure of the area around each point, and the pairs of neighbours."""
    n, tree = len(pos), point_tree(pos)
    if n == 0:
        return np.zeros(0), (np.zeros(0, np.int64), np.zeros(0, np.int64))
    # Column 0 is the point itself. In a lattice of squares or of moderately oblong
    # rectangles, the nearest and the third nearest point span one rectangle.
    distance, near = tree.query(pos, min(_NEIGHBOURS + 1, n))
    area = distance[:, 1] * distance[:, min(3, n - 1)]
    if _is_regular(area):
        near = tree.query_ball_point(pos, _AS_NEAR * distance[:, -1])
    return area, (np.arange(n).repeat([*map(len, near)]), np.concatenate(near))


def _is_regular(area: np.ndarray) -> bool:
    """Whether far more of the areas agree with another than chance would explain."""
    if len(area) < 2 or not area.all():
        return False
    return np.quantile(np.diff(np.sort(np.log(area))), 1 / 3) < _TIED / len(area)


def _rounded(area: np.ndarray) -> np.ndarray:
    """Returns the areas as multiples of the median one, rounded to ``_STEPS``."""
    median = np.quantile(area, 0.5, method='lower')
    return np.exp2(np.round(_STEPS * np.log2(area / median)) / _STEPS)
