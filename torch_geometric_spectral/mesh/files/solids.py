"""Splits three-dimensional cells into tetrahedra, so that neighbours agree.

All nodes of the mesh are put in one order. The *lead* of an edge, a face or a cell is
its first node in that order. A face is split into the triangles from its lead to its
other edges, and a cell into the tetrahedra from its lead to its other faces. The split
of a face then depends on that face alone, and so both of its cells make the same one.

This is a pulling triangulation (De Loera, Rambau and Santos, "Triangulations", 2010).
Dompierre et al. use it for first-order cells, in the order of the ids ("How to
subdivide pyramids, prisms and hexahedra into tetrahedra", 1999). We order by position
instead. A regular grid then gets a regular split under any numbering, periodic sides
get the same diagonals, and so do the top and bottom of a thin, warped cell, whose
pieces would otherwise fold.
"""

from collections.abc import Callable, Iterator
from functools import reduce

import numpy as np

from ..shape import norm
from .kinds import PYRAMID, TETRA, Block, Family, Pieces, Site, around, join, site

_CHUNK = 2**13  # So many cells are treated at a time, which keeps them in the cache.
_HOPELESS = 0.45  # No order mends a mesh with this share of its volume in folds.
_PATIENCE = 30  # The search for a better order ends after so many fruitless shuffles.


def split_solids(
    blocks: list[Block], pos: np.ndarray, height: np.ndarray
) -> tuple[Pieces, np.ndarray]:
    """Returns the pieces of all blocks, and each node's place in the order."""
    role, key = _precedence(blocks, pos, height)
    order = _Order(np.lexsort((key, -role)))
    coordinates = np.ascontiguousarray(pos.T)

    def pull(cells: list[Block]) -> Pieces:
        return join([part for b in cells for part in _pull(b, order, coordinates)])

    def cut_and_pull(cells: list[Block]) -> Pieces:
        return pull([part for block in cells for part in _cut_corners(block)])

    # Cutting off the corners gives shorter edges, but can fold a thin, curved cell.
    can_cut, tried = all(map(_has_middles_on_edges_only, blocks)), []
    for way in [cut_and_pull, pull] if can_cut else [pull]:
        pieces = way(blocks)
        folds = pieces.folds()
        if not folds.any():
            return pieces, order.place
        tried.append((folds, way))
    folds, way = min(tried, key=lambda attempt: attempt[0].sum())
    if folds.sum() > _HOPELESS * np.abs(pieces.size).sum():
        return pieces, order.place
    # A face that is not convex must be split from its reflex corner.
    for block in blocks:
        role[_reflex_corners(block.rows(folds[block.ids] > 0), pos)] = 0.5
    order.put(np.arange(len(pos)), np.lexsort((key, -role)))
    _unfold(blocks, way, order, role)
    return way(blocks), order.place


class _Order:
    """The node at each place of the order, and the place of each node."""

    def __init__(self, node: np.ndarray) -> None:
        # The last place serves the id -1, so that a missing middle never leads.
        self.node, self.place = node, np.full(len(node) + 1, len(node))
        self.put(np.arange(len(node)), node)

    def put(self, places: np.ndarray, nodes: np.ndarray) -> None:
        self.node[places], self.place[nodes] = nodes, places


def _unfold(
    blocks: list[Block],
    way: Callable[[list[Block]], Pieces],
    order: _Order,
    role: np.ndarray,
) -> None:
    """Changes the order so that fewer cells fold when they are split in this way.

    A cell that is strongly warped folds under some orders and not under others. So we
    shuffle the nodes of the folded cells, each within its role, until none is left
    (Moser and Tardos, "A constructive proof of the general Lovász local lemma", 2010).
    If that fails, the best order that was seen stays.
    """
    rng, folds = np.random.default_rng(0), way(blocks).folds()
    least, best, patience = folds.sum(), order.node.copy(), _PATIENCE
    while patience and folds.any():
        moved = np.zeros(len(order.place), dtype=bool)
        for block in blocks:
            folded = block.rows(folds[block.ids] > 0)
            moved[np.column_stack([folded.corner, *folded.middle.values()])] = True
        places = np.sort(order.place[:-1][moved[:-1]])
        nodes = order.node[places]
        order.put(places, nodes[np.lexsort((rng.random(len(nodes)), -role[nodes]))])
        near = [block.rows(moved[block.corner].any(axis=1)) for block in blocks]
        ids = np.concatenate([block.ids for block in near])
        folds[ids] = way([block for block in near if len(block.ids)]).folds()[ids]
        patience = _PATIENCE if folds.sum() < 0.9 * least else patience - 1
        if folds.sum() < least:
            least, best = folds.sum(), order.node.copy()
    order.put(np.arange(len(best)), best)


def _reflex_corners(block: Block, pos: np.ndarray) -> np.ndarray:
    """Returns the nodes at which a face of these cells has an angle above 180°."""
    faces = np.array(block.family.quads, dtype=int)
    quad = block.corner[:, faces].reshape(-1, 4)
    side = pos[np.roll(quad, -1, axis=1)] - pos[quad]
    turn = np.cross(np.roll(side, 1, axis=1), side)
    return quad[np.einsum('qcd,qd->qc', turn, turn.sum(axis=1)) < 0]


def _has_middles_on_edges_only(block: Block) -> bool:
    complete = all(node.min() >= 0 for node in block.middle.values())
    return complete and block.middle.keys() == set(block.family.edges)


def _cut_corners(block: Block) -> list[Block]:
    """Cuts each corner off a second-order cell, through the middles of its edges.
    Returns those tips and the core that is left, all as cells of first order. So a
    tetrahedron falls into four smaller ones and an octahedron."""
    edges, faces = block.family.edges, block.family.faces
    middle = np.stack([block.middle[edge] for edge in edges], axis=1)
    # The corners of the core are the middles, and it has a face within each old face.
    inner = [tuple(edges.index(site(*ends)) for ends in around(f)) for f in faces]
    cuts, parts = [], []
    for corner in range(block.family.corners):
        # Each old face at this corner leads from one of the corner's edges to the next.
        following = {
            within[face.index(corner)]: within[face.index(corner) - 1]
            for face, within in zip(faces, inner)
            if corner in face
        }
        cut = [min(following)]
        while len(cut) < len(following):
            cut.append(following[cut[-1]])
        tip = np.column_stack([middle[:, cut], block.corner[:, corner]])
        parts.append(Block(TETRA if len(cut) == 3 else PYRAMID, block.ids, tip, {}))
        cuts.append(tuple(cut))
    core_edges = [site(*ends) for face in inner for ends in around(face)]
    core = Family(len(edges), core_edges, inner + cuts)
    return [*parts, Block(core, block.ids, middle, {})]


def _precedence(
    blocks: list[Block], pos: np.ndarray, height: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each node's role and key. Higher roles come first, and then lower keys.

    The middle of a cell, a face or an edge has the role 3, 2 or 1. So it leads its own
    site, and every node takes part. Of two middles, that of the longer edge comes
    first, since a cut along a thin, curved face would leave the face.
    """
    role, key = np.zeros(len(pos)), height.copy()
    sites = [(at, block) for block in blocks for at in block.middle]
    for at, block in sorted(sites, key=lambda pair: len(pair[0])):
        present = block.middle[at] >= 0
        node, corner = block.middle[at][present], block.corner[present].T
        edges = [edge for edge in block.family.edges if set(edge) <= set(at)]
        lengths = [norm(pos[corner[a]] - pos[corner[b]]) for a, b in edges]
        role[node] = {2: 1, 4: 2}.get(len(at), 3)
        key[node] = height[node] - 2 * np.max(lengths, axis=0)
    return role, key


def _flags(family: Family) -> tuple[list[Site], np.ndarray, np.ndarray]:
    """Lists a family's sites, from the corners up to the whole cell, and its *flags*.
    A flag is the cell, one of its faces, an edge of that, and an end of the edge. They
    are returned as ``[4, flags]`` places among the sites, and once more with the last
    two rows swapped wherever that makes the tetrahedron of their centres positive."""
    sites = [(corner,) for corner in range(family.corners)] + family.edges
    sites += [site(*face) for face in family.faces] + [(*range(family.corners),)]
    flags, oriented = [], []
    for face in family.faces:
        outer = len(sites) - 1, sites.index(site(*face))
        for a, b in around(face):
            edge = sites.index(site(a, b))
            flags += [(*outer, edge, a), (*outer, edge, b)]
            oriented += [(*outer, a, edge), (*outer, edge, b)]
    return sites, np.transpose(flags), np.transpose(oriented)


def _pull(block: Block, order: _Order, coordinates: np.ndarray) -> Iterator[Pieces]:
    """Splits a block. Its pieces are the flags whose four leads all differ."""
    if block.family is TETRA and not block.middle:
        yield Pieces(block.corner.T, block.ids, _volumes(coordinates, block.corner.T))
        return
    sites, flags, oriented = _flags(block.family)
    inner = [[i for i, s in enumerate(sites) if set(s) < set(at)] for at in sites]
    for start in range(0, len(block.ids), _CHUNK):
        rows = slice(start, start + _CHUNK)
        leads = [*order.place[block.corner[rows].T]]
        for at, within in [*zip(sites, inner)][len(leads) :]:
            own = [order.place[block.middle[at][rows]]] if at in block.middle else []
            leads.append(reduce(np.minimum, own + [leads[i] for i in within]))
        lead = np.stack(leads)
        keep = np.stack(
            [
                (lead[a] != lead[b]) & (lead[b] != lead[c]) & (lead[c] != lead[d])
                for a, b, c, d in flags.T
            ]
        )
        keep[0] |= ~keep.any(axis=0)  # A cell that has collapsed keeps one flat piece.
        cell, flag = np.divmod(np.flatnonzero(keep.T), len(keep))
        starts = oriented * lead.shape[1]
        simplex = order.node[lead].take(starts.take(flag, axis=1) + cell)
        yield Pieces(simplex, block.ids[rows][cell], _volumes(coordinates, simplex))


def _volumes(coordinates: np.ndarray, simplex: np.ndarray) -> np.ndarray:
    """Returns the signed volumes of tetrahedra, given the positions as ``[3, N]``."""
    x, y, z = (axis.take(simplex[1:]) - axis.take(simplex[0]) for axis in coordinates)
    terms = (x[i - 2] * (y[i - 1] * z[i] - y[i] * z[i - 1]) for i in range(3))
    return reduce(np.add, terms) / 6
