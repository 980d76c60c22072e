"""Chooses the Laplacian for a ``Data`` object and the options of the transform.

It refuses data that could be meant in two ways, such as a mesh whose cells have the
wrong name, and options that do not suit the shape. ``eigenbasis.py`` then solves for
the modes of the chosen Laplacian.
"""

from typing import Optional, Union

import numpy as np
from torch_geometric.data import Data

from ..inputs.store import has_edges
from .cells import facets
from .cotangent import ConsistentLaplacian, CotangentLaplacian
from .delaunay import CloudLaplacian, DelaunayLaplacian
from .domain import Domain, make_domain
from .laplacian import SurfaceLaplacian
from .periodic import Translations
from .sampling import check_sampling
from .shape import Shape, as_array, distinct_rows, marked_corners, read_cells
from .unread import refuse_unread_cells

_BY_MASS = {'lumped': CotangentLaplacian, 'consistent': ConsistentLaplacian}


def choose_laplacian(
    data: Data,
    shape: Shape,
    *,
    delaunay: bool,
    mass: str,
    weld: Optional[bool],
    dirichlet: Union[bool, str, tuple[str, ...]],
    periodic: Optional[Translations],
) -> SurfaceLaplacian:
    """Returns the Laplacian of ``shape``, which was read from ``data``. The options are
    those of ``AddMeshEigenbasis``. Its matrices are assembled later, on first use."""
    refuse_unread_cells(data, shape)
    if shape.cell is None:
        _check_cloud(data, mass, periodic)
    elif shape.is_volume:
        _check_volume(data, shape, delaunay)
    if isinstance(dirichlet, str):
        dirichlet = (dirichlet,)
    names = () if isinstance(dirichlet, bool) else dirichlet
    fixed = marked_vertices(data, names, len(shape.pos)) if names else bool(dirichlet)
    part = np.zeros(len(shape.pos), int) if data.batch is None else as_array(data.batch)
    # All checks precede the caches, which may hold what earlier releases made of a
    # shape that is now refused.
    domain = make_domain(shape, weld, fixed, periodic, part)._replace(names=names)
    if names:
        _check_fixed(domain)
    if shape.cell is None:
        check_sampling(domain.shape.pos)
        return CloudLaplacian(domain)
    return (DelaunayLaplacian if delaunay else _BY_MASS[mass])(domain)


def marked_vertices(data: Data, names: tuple[str, ...], num_nodes: int) -> np.ndarray:
    """Returns the mask of the vertices that any of these attributes marks."""
    return np.any([_read_mask(data, name, num_nodes) for name in names], axis=0)


def _check_fixed(domain: Domain) -> None:
    """Refuses named masks that mark no vertex, or only vertices that are in no cell."""
    cell, fixed = domain.shape.cell, domain.fixed[domain.joined]
    if len(fixed) > 0 and not (fixed if cell is None else fixed[cell]).any():
        raise ValueError(
            f"'dirichlet' names {', '.join(map(repr, domain.names)):.80}, where no "
            f'vertex of the shape is marked, so nothing would be fixed. Mark the '
            f"vertices ('torch.isclose' finds those that '==' misses by rounding), or "
            f"leave out 'dirichlet'."
        )


def _read_mask(data: Data, name: str, num_nodes: int) -> np.ndarray:
    """Returns the mask of the fixed vertices from the attribute of this name."""
    mask = as_array(getattr(data, name, None))
    if mask.dtype != bool or mask.shape not in [(num_nodes,), (num_nodes, 1)]:
        got = f'{mask.dtype} of shape {list(mask.shape)}'
        raise ValueError(
            f"'dirichlet' names the attribute {name!r:.40}, which must hold one "
            f'boolean for each of the {num_nodes} vertices (got '
            f'{got if name in data else "no such attribute"}). Convert zeros and ones '
            f"with '.bool()', and ids with 'index_to_mask'."
        )
    return mask.ravel()


def _check_cloud(data: Data, mass: str, periodic: Optional[Translations]) -> None:
    """Refuses data without cells that is probably not meant as one point cloud, and
    options that a cloud cannot have."""
    if has_edges(data):
        raise ValueError(
            "The data has edges but no 'face'. If 'FaceToEdge()' deleted a mesh's "
            "faces, give it remove_faces=False, or apply it after 'AddMeshEigenbasis'. "
            'For a point cloud, add the edges afterwards. For a graph, use '
            "'AddLaplacianEigenbasis'."
        )
    if data.batch is not None and data.batch.any():
        raise ValueError(
            'A batch of point clouds would be read as one surface. Apply '
            "'AddMeshEigenbasis' to each cloud, before batching."
        )
    if mass == 'consistent':
        raise ValueError(
            "A point cloud has no cells, and so no consistent mass. Leave out 'mass', "
            "or give the data 'face' or 'tetra'."
        )
    if periodic:
        raise ValueError(
            "A point cloud has no sides for 'periodic' to join. Give the data 'face' "
            "or 'tetra', as 'scipy.spatial.Delaunay' makes them for a box."
        )


def _check_volume(data: Data, shape: Shape, delaunay: bool) -> None:
    """Refuses ``delaunay`` for a volume, and faces that belong to no tetrahedron."""
    if delaunay:
        raise ValueError("'delaunay' is for triangles. Leave it out for tetrahedra.")
    face = read_cells(data, 'face', len(shape.pos))
    if face is not None and shape.cell is not None:
        on_face = np.bincount(face.T.ravel(), minlength=len(shape.pos)) > 0
        known = facets(shape.cell[marked_corners(shape.cell, on_face) >= 3])
        first = distinct_rows(np.sort(np.concatenate([known, face]), axis=1))[0]
        # A triangle that first occurs after the known facets is none of them.
        if (first >= len(known)).any():
            raise ValueError(
                "The data has both 'tetra' and 'face', and some faces belong to no "
                "tetrahedron. Delete 'face' to solve on the volume, or 'tetra' to "
                'solve on the surface.'
            )
