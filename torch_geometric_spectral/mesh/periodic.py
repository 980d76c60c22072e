"""Joins the sides of a mesh that a translation takes to each other.

Only vertices are joined. The cells stay where they are, and so keep their geometry. In
a volume, two matching sides may cut their quadrilaterals along different diagonals.

A mesh that repeats under two translations also repeats under their sum and difference.
Those join the third pair of a hexagon's sides, for example, so they are tried too.
"""

import itertools
from typing import Any, Optional

import numpy as np

from .boundary import Boundary, apart, touching, written
from .search import point_tree
from .shape import Shape, as_array, distinct_rows, linked_groups, norm

Translations = tuple[tuple[float, ...], ...]

# A translated vertex may miss its partner by this fraction of the translation, on top
# of the rounding to its dtype. Text files often hold only six digits.
_DIGITS = 1e-5
# Facets that a translation brings within this fraction of their cells must be joined.
_NEAR = 0.05
# Two facets are parallel if the inner product of their outward vectors exceeds this.
_PARALLEL = 0.9999


def read_translations(periodic: Any) -> Optional[Translations]:
    """Returns the option ``periodic`` as plain numbers, or refuses it."""
    if periodic is None:
        return None
    try:
        rows = np.atleast_2d(as_array(periodic).astype(float))
    except (TypeError, ValueError):
        rows = np.full((1, 1), np.nan)
    if rows.size == 0:
        return None
    is_table = rows.shape[1:] in [(2,), (3,)]
    if not (is_table and np.isfinite(rows).all() and rows.any(axis=1).all()):
        raise ValueError(
            f"'periodic' must list translations, each of 2 or 3 finite numbers that "
            f'are not all zero (got {periodic!r:.60}). For a unit square that repeats '
            f'in both directions, pass periodic=[(1, 0), (0, 1)].'
        )
    return tuple(map(tuple, rows.tolist()))


def join_sides(
    shape: Shape, outer: Boundary, translations: Translations
) -> tuple[np.ndarray, Boundary]:
    """Returns each vertex's id among the joined vertices, and what remains of the
    boundary ``outer``. It refuses sides that do not match."""
    assert shape.cell is not None
    if len(outer.facet) == 0:
        raise _no_side(shape, translations[0])
    if len(translations[0]) == 2 and np.ptp(shape.pos[:, 2]) > shape.rounding():
        raise ValueError(
            "The translations in 'periodic' have 2 numbers, but the mesh does not lie "
            'in the plane of x and y. Give each translation 3 numbers.'
        )
    steps = _with_combinations(np.array([[*t, 0][:3] for t in translations]))
    pairs = _partners(shape, outer, steps)
    is_joined = np.array([_equal_facets(outer, p, len(shape.pos)) for p in pairs])
    rest = np.flatnonzero(~is_joined.any(axis=0))
    unpaired = outer.select(rest)
    for row, own in zip(is_joined, pairs):
        row[rest] = _facing_facets(shape, unpaired, own)
    for part in np.unique(outer.part):
        works: Any = is_joined[:, outer.part == part].any(axis=1)
        _check_translations(shape, translations, steps, works)

    is_wall: Any = ~is_joined.any(axis=0)
    walls = outer.select(is_wall)
    unmatched = _continues(walls, outer.select(~is_wall), len(shape.pos))
    gap = _NEAR * np.minimum(walls.widths(), walls.depth)
    for step, own in zip(steps, pairs):
        if own.size > 0:
            unmatched[touching(walls, gap, step)[0]] = True
    if unmatched.any():
        raise ValueError(
            f"The sides that 'periodic' joins do not match near "
            f'{written(walls.corner[unmatched.argmax()].mean(axis=0))}: some of their '
            f'vertices have no partner on the opposite side. Mesh both sides with the '
            f"same vertices, as Gmsh's 'Periodic' does, and check the translations."
        )

    # A corner reaches its other copies through several translations.
    source, target = np.concatenate(pairs, axis=1)
    joined = linked_groups(source, target, len(shape.pos))
    cell = joined[shape.cell]
    if ((cell == cell[:, :1]).all(axis=1) & (np.ptp(shape.cell, axis=1) > 0)).any():
        raise ValueError(
            "'periodic' joins all corners of a cell into one vertex. Refine the mesh."
        )
    return joined, walls


def _with_combinations(steps: np.ndarray) -> np.ndarray:
    """Returns the translations, followed by the sums and differences of the first
    three. Of a combination and its negative, only one is listed."""
    first = steps[:3]
    signs = [
        row
        for row in itertools.product((1, 0, -1), repeat=len(first))
        if np.count_nonzero(row) > 1 and row > (0,) * len(first)
    ]
    sums = np.reshape(signs, (-1, len(first))) @ first
    return np.concatenate([steps, sums[norm(sums) > _DIGITS * norm(first).max()]])


def _partners(shape: Shape, outer: Boundary, steps: np.ndarray) -> list[np.ndarray]:
    """Returns ``[2, pairs]`` for each translation: the vertices of the boundary that it
    takes to another such vertex, and those others. No vertex occurs twice in a row."""
    vertex, place = np.unique(outer.facet, return_index=True)
    part, pos = outer.part[place // outer.facet.shape[1]], shape.pos[vertex]
    reaches = 2 * shape.rounding() + _DIGITS * norm(steps)
    tree, pairs = point_tree(apart(pos, part, reaches.max())), []
    for step, reach in zip(steps, reaches):
        moved = apart(pos + step, part, reaches.max())
        distance, near = tree.query(moved, distance_upper_bound=reach)
        # If several vertices come within reach of one, the nearest is its partner.
        found = distance.argsort()[: np.isfinite(distance).sum()]
        found = found[np.unique(near[found], return_index=True)[1]]
        pairs.append(vertex[np.stack([found, near[found]])])
    return pairs


def _equal_facets(outer: Boundary, pairs: np.ndarray, num_nodes: int) -> np.ndarray:
    """Returns the mask of the facets that one translation takes to another facet, and
    of those others. Two facets that face the same way do not count, since the mesh then
    overlaps its translate."""
    partner = np.full(num_nodes, -1)
    partner[pairs[0]] = pairs[1]
    source, target = (np.flatnonzero(_within(outer, p)) for p in pairs)
    rows = np.concatenate([outer.facet[target], partner[outer.facet[source]]])
    # The targets are distinct and come first, so each has its own place as its id.
    image = distinct_rows(np.sort(rows, axis=1))[1][len(target) :]
    ends = np.stack([source[image < len(target)], target[image[image < len(target)]]])
    is_joined = np.zeros(len(outer.facet), dtype=bool)
    is_joined[ends[:, np.einsum('pd,pd->p', *outer.outward[ends]) < _PARALLEL]] = True
    return is_joined


def _facing_facets(shape: Shape, outer: Boundary, pairs: np.ndarray) -> np.ndarray:
    """Returns the mask of the facets that one translation joins although their
    diagonals differ. Each of their corners has a partner, whose facets face them."""
    outward = []
    for ends in pairs:
        side, sums = outer.select(_within(outer, ends)), np.zeros_like(shape.pos)
        np.add.at(sums, side.facet, side.outward[:, None])
        outward.append(sums[ends])
    facing = pairs[:, np.einsum('pd,pd->p', *outward) < 0]
    return _within(outer, facing[0]) | _within(outer, facing[1])


def _within(outer: Boundary, vertices: np.ndarray) -> Any:
    """Returns the mask of the facets whose corners are all among these vertices."""
    return np.isin(outer.facet, vertices).all(axis=1)


def _check_translations(
    shape: Shape, translations: Translations, steps: np.ndarray, works: np.ndarray
) -> None:
    """Refuses a translation that joins no facets, unless it is the sum or difference of
    some that do. ``works`` marks the ``steps`` that join facets."""
    reached = _with_combinations(steps[works]) if works.any() else steps[:0]
    for translation, step in zip(translations, steps):
        miss = np.minimum(norm(reached - step), norm(reached + step))
        if not (miss <= _DIGITS * norm(step)).any():
            raise _no_side(shape, translation)


def _continues(rest: Boundary, joined: Boundary, num_nodes: int) -> np.ndarray:
    """Returns the mask of the facets in ``rest`` that continue a joined side, in its
    own plane. Only a part of such a side has found its match."""
    # Each vertex keeps the outward vector of one of its joined facets. That may be from
    # another side where two sides meet, but then other vertices tell.
    outward = np.zeros((num_nodes, 3))
    outward[joined.facet] = joined.outward[:, None]
    products = np.einsum('bcd,bd->bc', outward[rest.facet], rest.outward)
    return (products > _PARALLEL).any(axis=1)


def _no_side(shape: Shape, translation: tuple[float, ...]) -> ValueError:
    extent = np.ptp(shape.pos, axis=0)[: len(translation)]
    return ValueError(
        f"The translation {written(translation)} in 'periodic' takes no side of the "
        f'mesh to a matching opposite side. The mesh measures {written(extent)}. Give '
        f"the whole step from one side to the other, in the units of 'pos', and mesh "
        f'both sides with the same vertices.'
    )
