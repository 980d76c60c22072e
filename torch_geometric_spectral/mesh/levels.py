"""Gives each level of a shape's hierarchy its modes.

A coarse level does not solve for modes of its own. The Laplacian of the summed weights
would overrate every eigenvalue, by a factor of about a cluster's width in edges. So the
level averages the shape's modes over its clusters, and keeps their eigenvalues.
"""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
import torch

from ..basis.stamp import make_stamp
from ..basis.stored import BasisDict, StoredBasis
from ..laplacians.laplacian import Flag, Kind
from ..solve.ties import whole_eigenspaces
from .shape import as_array

# ``is_restriction`` and ``check_shape`` read the values of only these fields of a
# basis. A caller can copy them to the host in one transfer, and need not copy the rest.
COMPARED_FIELDS = ('values', 'count', 'mass', 'distances', 'stamp')

# Averaging over the clusters shrinks a mode that varies within them. A level keeps as
# many of the lowest modes as it can, such that every combination of them retains more
# than this share of its squared norm.
_RESOLVED = 0.25
_ROWS = 8192  # So many rows are worked on at once, to keep the temporary arrays small.
_SAME = 1e-3  # Masses or eigenvalues that differ by a smaller fraction count as equal.


def restrict_basis(basis: StoredBasis, cluster: np.ndarray, k: int) -> BasisDict:
    """Returns the basis of the clusters, with at most ``k`` modes, on the host.

    The modes are averaged over each cluster by mass. Those that vary too fast for the
    clusters are dropped, and the others are made orthonormal again. The clusters' mass
    is always lumped.
    """
    values, count, cutoff = (
        as_array(field).copy() for field in (basis.values, basis.count, basis.cutoff)
    )
    real, fine_mass = values.dtype, as_array(basis.mass)
    mass, share = np.bincount(cluster, fine_mass), np.ones(len(cluster), real)
    np.divide(fine_mass, mass[cluster], out=share, where=mass[cluster] > 0)
    ends, sizes = (cluster, np.arange(len(cluster))), (len(mass), len(cluster))
    mean = scipy.sparse.csr_array((share, ends), sizes)
    component = np.empty(len(mass), dtype=np.int64)
    component[cluster] = basis.component_ids()

    vectors, gradients = (
        _means(mean, as_array(table), k) for table in (basis.vectors, basis.gradients)
    )
    members = np.split(
        component.argsort(kind='stable'), np.bincount(component).cumsum()
    )
    for c in np.flatnonzero(count):
        blocks = np.array_split(members[c], len(members[c]) // _ROWS + 1)
        parts = (np.sqrt(mass[b, None]) * vectors[b, : count[c]] for b in blocks)
        gram: Any = sum(part.T @ part for part in parts)  # This is V' M V.
        if (kept := _resolved(gram)) < count[c]:
            count[c] = kept = max(int(whole_eigenspaces(values[c], kept)), 1)
            cutoff[c], values[c, kept:] = values[c, kept], 0
        # Multiplying by the inverse of the Cholesky factor is Gram-Schmidt, starting
        # from the lowest mode. So no mode is mixed with the modes above it.
        change = np.zeros((k, k), real)
        change[:kept, :kept] = np.linalg.inv(scipy.linalg.cholesky(gram[:kept, :kept]))
        for b in blocks:
            vectors[b] = vectors[b] @ change
            gradients[b] = (gradients[b].reshape(-1, k) @ change).reshape(-1, 3, k)

    arrays = {
        'vectors': vectors,
        'values': values[:, :k].copy(),
        'cutoff': cutoff,
        'mass': mass.astype(real),
        'gradients': gradients,
        'normals': mean @ as_array(basis.normals),
        'share': share,
        'count': count,
        'component': component,
        'stamp': make_stamp(len(mass), len(count), Kind.SURFACE, Flag.NONE, 0),
    }
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


def is_restriction(coarse: StoredBasis, fine: StoredBasis, cluster: np.ndarray) -> bool:
    """Whether :func:`restrict_basis` could have made ``coarse`` from ``fine``: its
    masses are those of ``fine`` summed over the clusters, and the modes that both keep
    have the same eigenvalues."""
    if len(fine.vectors) != len(cluster) or len(fine.count) != len(coarse.count):
        return False
    k = min(coarse.values.size(1), fine.values.size(1))
    ours, theirs = (as_array(basis.values)[:, :k] for basis in (coarse, fine))
    count = np.minimum(as_array(coarse.count), as_array(fine.count))
    differ = np.abs(ours - theirs) > _SAME * theirs.max(axis=1, keepdims=True)
    if (differ & (np.arange(k) < count[:, None])).any():
        return False
    summed = np.bincount(cluster, as_array(fine.mass))
    return np.allclose(as_array(coarse.mass), summed, rtol=_SAME, atol=0)


def _means(mean: scipy.sparse.csr_array, field: np.ndarray, k: int) -> np.ndarray:
    """Returns the cluster means of the first ``k`` modes: ``(mean @ field)[..., :k]``.
    It works in blocks of rows, so that the other modes' means take little memory."""
    out = np.empty((mean.shape[0], *field.shape[1:-1], k), field.dtype)
    for start in range(0, len(out), _ROWS):
        block = mean[start : start + _ROWS] @ field.reshape(len(field), -1)
        out[start : start + _ROWS] = block.reshape(-1, *field.shape[1:])[..., :k]
    return out


def _resolved(gram: np.ndarray) -> int:
    """Returns how many modes a level can keep, given the Gram matrix of their means.

    That is the size of the largest top left block whose eigenvalues all exceed
    ``_RESOLVED``. With ``_RESOLVED`` subtracted from the diagonal, a Cholesky
    factorisation fails in the first row after that block, and LAPACK reports the row.
    """
    failed_at = scipy.linalg.lapack.dpotrf(gram - _RESOLVED * np.eye(len(gram)))[1]
    return failed_at - 1 if failed_at else len(gram)
