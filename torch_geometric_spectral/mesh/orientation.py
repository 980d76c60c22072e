"""Notices a shape that was turned or mirrored after its basis was made.

Such a basis is still valid for anything that is invariant to rotations. But its stored
gradients point along the old axes, so they must not meet a velocity along the new ones.
The basis does not record its axes. So we compute the modes' gradients again at a few
vertices of each shape, and compare. A hierarchy holds the means of those gradients, and
is compared with them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import scatter

from ..basis.layout import runs, starts
from ..basis.stamp import read_stamp
from ..basis.stored import StoredBasis
from ..devices import from_host
from ..tracing import as_constant, without_autocast
from .copies import first_copies
from .eigenbasis import CheckedShape
from .elements import linear_elements
from .gradients import NEIGHBOURS, cloud_gradients
from .shape import Shape, norm
from .sizes import Sizes

_PROBES = 7  # So many vertices of each shape are compared.
# A gradient has changed if it differs by this fraction, or about a third of a degree.
_CHANGED = 5e-3


class _Stencils(NamedTuple):
    """The gradient at a probe is the sum of its weights times rows of the signal."""

    vertex: Tensor  # [shapes * _PROBES]: the probes.
    probe: Tensor  # For each term, its probe and the row that it reads.
    row: Tensor
    weight: Tensor  # [terms, 3]


def check_orientation(checked: CheckedShape, stored: StoredBasis) -> None:
    """Refuses the basis if most probes of a shape disagree with it. A few may disagree
    for other reasons, such as a sliver or a repeated cell. It waits once for a GPU."""
    if len(stored.vectors) == 0:
        return
    stencils = checked.remember('stencils', stored, _stencils)
    if as_constant(_is_turned, stencils, stored.vectors, stored.gradients):
        raise ValueError(
            'The shape was turned or mirrored after its eigenbasis was made, and '
            "'directional=True' needs the modes' gradients along the present axes. "
            "Apply 'AddMeshEigenbasis', and then any pooling, after every rotation."
        )


@torch.no_grad()
def _is_turned(stencils: _Stencils, vectors: Tensor, gradients: Tensor) -> bool:
    vertex, probe, row, weight = stencils
    steps = (vectors[row] - vectors[vertex[probe]]).to(weight.dtype)
    terms = weight[..., None] * steps[:, None]
    now, then = scatter(terms, probe, 0, len(vertex)), gradients[vertex]
    # The gradient of a constant mode is all rounding, which must not count as a change.
    sizes = scatter(weight.abs().sum(1), probe, 0, len(vertex))
    rounding = 1e-5 * sizes * vectors[vertex].abs().amax(1)
    gap, size = (t.flatten(1).abs().amax(1) for t in (now - then, then))
    changed = (gap > _CHANGED * size + rounding).view(-1, _PROBES)
    return bool((2 * changed.sum(1) > _PROBES).any())


def check_level_orientation(
    fine: StoredBasis, coarse: StoredBasis, cluster: Tensor, sizes: list[Sizes]
) -> None:
    """Refuses a first level that was kept while its shape was turned and given a new
    basis. ``sizes`` are those of both bases. It waits once for a GPU."""
    if as_constant(_is_level_turned, fine, coarse, cluster, sizes):
        raise ValueError(
            'The shape was turned or mirrored after its hierarchy was made, and '
            "'directional=True' needs the levels' gradients along the present axes. "
            "Apply 'HierarchicalClusterPool' again, after 'AddMeshEigenbasis'."
        )


@torch.no_grad()
def _is_level_turned(
    fine: Any, coarse: Any, cluster: Tensor, sizes: list[Sizes]
) -> bool:
    """Takes the sum of the modes that the level keeps. The level's own modes span the
    means of that signal, whatever their signs, and must give its mean gradient too."""
    owner, own = (each.component for each in sizes)
    count, k = len(fine.count), fine.values.size(1)
    kept = torch.arange(k, device=cluster.device) < coarse.count[:, None]
    kept = (kept & (fine.values > 0)).to(fine.vectors.dtype)[owner].unsqueeze(2)
    with without_autocast(kept):
        signal = torch.cat([fine.vectors.unsqueeze(1) @ kept, fine.gradients @ kept], 1)
        sums = scatter(signal[..., 0] * fine.mass[:, None], cluster, 0, len(own))
        coefficients = scatter(coarse.vectors * sums[:, :1], own, 0, count)
        then = (coarse.gradients @ coefficients[own].unsqueeze(2))[..., 0]
    root = torch.where(coarse.mass > 0, coarse.mass, 1).sqrt()[:, None]
    now, then = sums[:, 1:] / root, then * root
    gap, size = (scatter(t.square().sum(1), own, 0, count) for t in (now - then, now))
    # The mean gradient over a large cluster can cancel, and leave only rounding.
    rounding = _CHANGED**2 * fine.values.amax(1)
    return bool((gap > _CHANGED**2 * (size + rounding)).any())


def _stencils(shape: Shape, on_host: StoredBasis) -> _Stencils:
    stamp, first = read_stamp(on_host.stamp), first_copies(shape, on_host)
    if shape.cell is None and stamp.checksum.any():
        raise ValueError(
            "'directional=True' needs the mesh's cells, but they were deleted. Keep "
            "'face' or 'tetra': give 'FaceToEdge' remove_faces=False."
        )
    # The probes are spread evenly over the distinct vertices that have a gradient.
    used = np.zeros(len(first), dtype=bool)
    vertices = first if shape.cell is None else first.take(shape.cell)
    used[vertices] = True
    sizes = stamp.nodes[stamp.nodes > 0]
    shapes = np.split(np.flatnonzero(used), used.cumsum()[starts(sizes)[1:] - 1])
    picks = np.arange(_PROBES) + 0.5
    probes = [rows[(picks * len(rows) / _PROBES).astype(int)] for rows in shapes]
    if shape.cell is None:
        terms = _of_cloud(shape, shapes, probes)
    else:
        terms = _of_mesh(shape, vertices, np.concatenate(probes))
    arrays = np.concatenate(probes), *terms[:2], terms[2].astype(np.float32)
    return _Stencils(*(from_host(a, on_host.vectors.device) for a in arrays))


def _of_mesh(
    shape: Shape, vertices: np.ndarray, probes: np.ndarray
) -> list[np.ndarray]:
    """Returns the terms of the size-weighted mean over the cells at each probe.
    ``vertices`` has the first copy of each cell's corners."""
    assert shape.cell is not None
    corners, is_probe = shape.cell.shape[1], np.zeros(len(shape.pos), dtype=bool)
    is_probe[probes] = True
    # This pairs each probe with its cells, and allows for probes that repeat.
    near = np.flatnonzero(is_probe.take(vertices))
    near = near[vertices.take(near).argsort()]
    found = vertices.take(near)
    begin, end = found.searchsorted(probes), found.searchsorted(probes, side='right')
    probe = np.arange(len(probes)).repeat(end - begin)
    cell = shape.cell[near[runs(begin, end - begin)] // corners]

    elements = linear_elements(torch.from_numpy(shape.pos), torch.from_numpy(cell.T))
    size, hats = (t.numpy() for t in elements)
    share = size / np.bincount(probe, size)[probe].clip(min=np.finfo(float).tiny)
    weight = (share[:, None, None] * hats).reshape(-1, 3)
    return [probe.repeat(corners), cell.ravel(), weight]


def _of_cloud(
    shape: Shape, shapes: list[np.ndarray], probes: list[np.ndarray]
) -> list[np.ndarray]:
    """Returns the terms of the fit to each probe's nearest points."""
    near = [
        rows[norm(shape.pos[rows] - shape.pos[i]).argsort()[: NEIGHBOURS + 1]]
        for rows, own in zip(shapes, probes)
        for i in own
    ]
    weights = [
        cloud_gradients(shape.pos[rows], np.zeros(len(rows)), np.eye(len(rows)))[0].T
        for rows in near
    ]
    probe = np.arange(len(near)).repeat([len(rows) for rows in near])
    return [probe, np.concatenate(near), np.concatenate(weights)]
