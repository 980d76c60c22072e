"""Joins the sides of a mesh that a translation takes to each other.

Only vertices are joined. The cells stay where they are, and so keep their geometry. In
a volume, two matching sides may cut their quadrilaterals along different diagonals.
"""

from typing import Any, Optional

import numpy as np
from scipy.spatial import KDTree

from .boundary import Boundary, apart, touching, written
from .shape import Shape, as_array, linked_groups, norm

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
    if len(translations[0]) == 2 and np.ptp(shape.pos[:, 2]) > shape.rounding():
        raise ValueError(
            "The translations in 'periodic' have 2 numbers, but the mesh does not lie "
            'in the plane of x and y. Give each translation 3 numbers.'
        )
    steps = [np.array([*translation, 0][:3]) for translation in translations]
    pairs, is_joined = [], np.zeros(len(outer.facet), dtype=bool)
    for translation, step in zip(translations, steps):
        pairs.append(_partners(shape, outer, step))
        is_joined |= _matched_facets(shape, outer, pairs[-1], translation)

    rest = outer.select(~is_joined)
    unmatched = _continues(rest, outer.select(is_joined), len(shape.pos))
    for step in steps:
        unmatched[
            touching(rest, _NEAR * np.minimum(rest.widths(), rest.depth), step)[0]
        ] = True
    if unmatched.any():
        raise _mismatch(rest.corner[unmatched.argmax()].mean(axis=0))

    # A corner reaches its other copies through several translations.
    joined = linked_groups(*np.concatenate(pairs, axis=1), len(shape.pos))
    cell = joined[shape.cell]
    if ((cell == cell[:, :1]).all(axis=1) & (np.ptp(shape.cell, axis=1) > 0)).any():
        raise ValueError(
            "'periodic' joins all corners of a cell into one vertex. Refine the mesh."
        )
    return joined, rest


def _partners(shape: Shape, outer: Boundary, step: np.ndarray) -> np.ndarray:
    """Returns ``[2, pairs]``: the vertices of the boundary that this translation takes
    to another such vertex, and those others. No vertex occurs twice in a row."""
    vertex, place = np.unique(outer.facet, return_index=True)
    part, pos = outer.part[place // outer.facet.shape[1]], shape.pos[vertex]
    reach = 2 * shape.rounding() + _DIGITS * float(norm(step))
    distance, near = KDTree(apart(pos, part, reach)).query(
        apart(pos + step, part, reach), distance_upper_bound=reach
    )
    # If several vertices come within reach of one, the nearest is its partner.
    found = distance.argsort()[: np.isfinite(distance).sum()]
    found = found[np.unique(near[found], return_index=True)[1]]
    return vertex[np.stack([found, near[found]])]


def _matched_facets(
    shape: Shape, outer: Boundary, pairs: np.ndarray, translation: tuple[float, ...]
) -> np.ndarray:
    """Returns the mask of the facets on the two sides that one translation joins. Those
    are the facets whose corners all have partners. The sides must face each other."""
    matched, outward = [], []
    for ends in pairs:
        matched.append(np.isin(outer.facet, ends).all(axis=1))
        side, sums = outer.select(matched[-1]), np.zeros_like(shape.pos)
        np.add.at(sums, side.facet, side.outward[:, None])
        outward.append(sums[ends])
    facing = np.einsum('pd,pd->p', *outward)
    is_joined = matched[0] | matched[1]
    in_every_shape = np.isin(outer.part, outer.part[is_joined]).all()
    if not (is_joined.any() and in_every_shape) or (facing > 0).any():
        extent = np.ptp(shape.pos, axis=0)[: len(translation)]
        raise ValueError(
            f"The translation {written(translation)} in 'periodic' takes no side of "
            f'the mesh to a matching opposite side. The mesh measures '
            f'{written(extent)}. Give the whole step from one side to the other, in '
            f"the units of 'pos', and mesh both sides with the same vertices."
        )
    # Here the corners of a facet have partners, but no facet lies between those.
    one_sided = (facing == 0) & (outward[0].any(axis=1) | outward[1].any(axis=1))
    if one_sided.any():
        raise _mismatch(shape.pos[pairs[0, one_sided.argmax()]])
    return is_joined


def _continues(rest: Boundary, joined: Boundary, num_nodes: int) -> np.ndarray:
    """Returns the mask of the facets in ``rest`` that continue a joined side, in its
    own plane. Only a part of such a side has found its match."""
    # Each vertex keeps the outward vector of one of its joined facets. That may be from
    # another side where two sides meet, but then other vertices tell.
    outward = np.zeros((num_nodes, 3))
    outward[joined.facet] = joined.outward[:, None]
    products = np.einsum('bcd,bd->bc', outward[rest.facet], rest.outward)
    return (products > _PARALLEL).any(axis=1)


def _mismatch(place: np.ndarray) -> ValueError:
    return ValueError(
        f"The sides that 'periodic' joins do not match near {written(place)}: some "
        f'of their vertices have no partner on the opposite side. Mesh both sides with '
        f"the same vertices, as Gmsh's 'Periodic' does, and list every translation "
        f'that takes a part of one side to another.'
    )
