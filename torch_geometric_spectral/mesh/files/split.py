"""Splits a mesh of any mix of cells into triangles or tetrahedra, and adds no point."""

from collections.abc import Iterable

import numpy as np

from .kinds import Block, Pieces, around, join, site
from .polygons import split_polygons
from .solids import split_solids

# The *height* of a point is measured along this direction, which no grid is aligned to.
_UP = np.sqrt([1 / 2, 1 / 3, 1 / 7])
# A few warped cells may fold a little, which costs less than the discretisation does.
# A mesh with a larger share of its size in folds is refused.
_MOST_FOLDED = 1e-3


def split(blocks: list[Block], pos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pieces ``[3 or 4, S]`` of the cells, in the order of the cells, and
    the number of pieces of each cell. The blocks must have the same dimension."""
    height = pos @ _UP
    if len(blocks) > 1:
        _share_middles(blocks, len(pos))
    if blocks[0].family.faces:
        pieces, place = split_solids(blocks, pos, height)
        if len(blocks) > 1:
            pieces = join([pieces, *_seals(blocks, place)])
    else:
        pieces = join([split_polygons(block, pos, height) for block in blocks])
    folds = pieces.folds() / (np.abs(pieces.size).sum() or 1)
    if folds.sum() > _MOST_FOLDED:
        worst = pos[pieces.simplex[:, pieces.parent == folds.argmax()]].mean((0, 1))
        raise ValueError(
            f'Some cells are tangled or too distorted to be split, most of all the one '
            f'at {worst.round(6).tolist()}: {folds.sum():.1%} of the mesh comes out '
            f"inside out. List each cell's corners in VTK's order, which goes around "
            f'each face, or refine the mesh where it is most curved.'
        )
    simplex, parent, _ = pieces
    if (parent[1:] < parent[:-1]).any():
        simplex = simplex.take(parent.argsort(kind='stable'), axis=1)
    return np.ascontiguousarray(simplex), np.bincount(parent)


class _Segments:
    """A table from pairs of nodes, in either order, to a node."""

    def __init__(self, entries: Iterable[np.ndarray], num_nodes: int) -> None:
        """Each entry is ``[3, M]``: the two ends, and the node or -1 for none."""
        table = np.concatenate([np.zeros((3, 0), dtype=int), *entries], axis=1)
        a, b, node = table[:, table[2] >= 0]
        self.is_end = np.zeros(num_nodes, dtype=bool)
        self.is_end[a] = self.is_end[b] = True
        self.keys, first = np.unique(self._key(a, b), return_index=True)
        self.node = node[first]

    def _key(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.minimum(a, b) * len(self.is_end) + np.maximum(a, b)

    def find(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Returns the node of each pair, or -1 if the table lacks the pair."""
        result = np.full(len(a), -1)
        rows = np.flatnonzero(self.is_end[a] & self.is_end[b])
        key = self._key(a[rows], b[rows])
        at = self.keys.searchsorted(key).clip(max=len(self.keys) - 1)
        result[rows] = np.where(self.keys[at] == key, self.node[at], -1)
        return result


def _share_middles(blocks: list[Block], num_nodes: int) -> None:
    """Gives each cell the middles that its neighbours have on its edges and faces, in
    place. A first-order cell would otherwise leave those nodes hanging."""
    # A middle halves its edge, or both diagonals of its face.
    halved = [
        (block, at, ends)
        for block in blocks
        for at, ends in [(edge, edge) for edge in block.family.edges]
        + [(site(*quad), quad[i::2]) for quad in block.family.quads for i in (0, 1)]
    ]
    known = _Segments(
        (
            np.vstack([block.corner[:, ends].T, block.middle[at]])
            for block, at, ends in halved
            if at in block.middle
        ),
        num_nodes,
    )
    lacking = [
        (block, at, ends) for block, at, ends in halved if at not in block.middle
    ]
    for block, at, (a, b) in lacking if len(known.keys) else []:
        node = known.find(block.corner[:, a], block.corner[:, b])
        if (node >= 0).any():
            block.middle[at] = np.maximum(node, block.middle.get(at, -1))


def _seals(blocks: list[Block], place: np.ndarray) -> list[Pieces]:
    """Where two triangles lie against a face with four corners, their common edge may
    cross the diagonal that we chose. Returns a flat tetrahedron for each such face. It
    has the triangles of both splits, and so closes the wall between them."""
    edges = _Segments(
        (
            block.corner[:, [*edge, edge[0]]].T
            for block in blocks
            for edge in {
                site(*ends)
                for face in block.family.faces
                if len(face) == 3
                for ends in around(face)
            }
        ),
        len(place),
    )
    seals = []
    for block in blocks:
        for face in block.family.quads:
            rows = np.flatnonzero(edges.is_end[block.corner[:, face]].all(axis=1))
            for at, node in block.middle.items():
                if set(at) <= set(face):
                    rows = rows[node[rows] < 0]
            quad = block.corner[rows][:, face]
            lead = place[quad].argmin(axis=1)
            quad = np.take_along_axis(quad, (lead[:, None] + range(4)) % 4, axis=1)
            crossed = edges.find(quad[:, 1], quad[:, 3]) >= 0
            crossed &= np.diff(np.sort(quad)).all(axis=1)
            if crossed.any():
                parent = block.ids[rows[crossed]]
                seals.append(Pieces(quad[crossed].T, parent, np.zeros(len(parent))))
    return seals
