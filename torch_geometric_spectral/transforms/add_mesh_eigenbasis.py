"""The transform that stores a shape's eigenbasis. ``mesh/`` computes it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Optional, Union

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.data.datapipes import functional_transform
from torch_geometric.transforms import BaseTransform

from ..basis.disk import CacheDir, check_cache_dir
from ..checks import check_basis_size, check_dtype, check_tol, positive_int
from ..edge_grad.shape import tie_to_positions
from ..mesh.choose import choose_laplacian
from ..mesh.eigenbasis import mesh_eigenbasis
from ..mesh.periodic import Translations, read_translations
from ..mesh.shape import batchable, read_shape
from ..tracing import varies

# 'repr' shows these options only if they differ from these defaults, so that data sets
# that were processed before the options existed do not look outdated.
_DEFAULTS = dict(weld=None, dirichlet=False, mass='lumped', periodic=None, tol=None)


@functional_transform('add_mesh_eigenbasis')
class AddMeshEigenbasis(BaseTransform):
    r"""Stores the Laplacian eigenbasis of a surface, a volume or a point cloud on it,
    in a form that survives batching and saving (functional name:
    :obj:`add_mesh_eigenbasis`).

    It solves :math:`\mathbf{L} \mathbf{v} = \lambda \mathbf{M} \mathbf{v}` on each
    connected component, with linear finite elements on :obj:`pos` and the triangles
    :obj:`face` :math:`(3, F)` or the tetrahedra :obj:`tetra` :math:`(4, T)`. An
    eigenspace that :obj:`k` would cut is dropped entirely. Cells that are repeated, or
    too thin to compute with, are left out, and a vertex in no cell has no mass and no
    modes. Without cells, :obj:`pos` is a point cloud, which needs the :obj:`mesh`
    extra. A volume comes back as a subclass of :class:`~torch_geometric.data.Data` that
    batches :obj:`tetra`. If you use your own subclass, it is not replaced, so derive it
    from :class:`VolumeData`.

    The basis has the entries of :func:`laplacian_eigenbasis`, with
    :math:`\mathbf{V}^{\top} \mathbf{M} \mathbf{V} = \mathbf{I}`, and :obj:`"mass"`
    :math:`(N)`, each vertex's area or volume. It also holds each mode's gradient, for
    :class:`SurfaceConv`. Scaling the shape afterwards makes the basis stale, so scale
    it first (see :func:`check_mesh_eigenbasis`). If :obj:`pos` requires grad, the basis
    of a mesh carries its derivative, and so does the output of every model that uses
    the basis (see :doc:`/derivatives`).

    Args:
        k (int, optional): The most modes that a component keeps.
            (default: :obj:`128`)
        cache_dir (str or os.PathLike, optional): A folder in which bases are kept
            between runs. Processes may share it. With :obj:`None`, the latest small
            ones are kept in :obj:`basis_cache`. (default: :obj:`None`)
        attr_name (str, optional): The attribute that holds the basis.
            (default: :obj:`"eigenbasis"`)
        delaunay (bool, optional): If :obj:`True`, uses the intrinsic Delaunay
            Laplacian, which has no negative weights and is more accurate on thin
            triangles. It needs the :obj:`mesh` extra. A point cloud always uses it.
            (default: :obj:`False`)
        dtype (torch.dtype, optional): :obj:`torch.float32` or
            :obj:`torch.float64`. (default: :obj:`torch.float32`)
        weld (bool, optional): Whether to join vertices at the same position, up to
            rounding. Joined vertices each keep their row in the basis. They get the
            same values of the modes, and divide their mass equally. With :obj:`None`,
            triangles are welded, but a volume with such vertices is refused, and so is
            a planar mesh with a slit. (default: :obj:`None`)
        dirichlet (bool or str or [str], optional): The vertices on which every mode is
            zero: :obj:`True` for the whole boundary, or the names of one or more
            boolean vertex attributes. (default: :obj:`False`)
        mass (str, optional): :obj:`"lumped"` for a diagonal :math:`\mathbf{M}`, or
            :obj:`"consistent"` for the finite elements' mass matrix.
            (default: :obj:`"lumped"`)
        periodic ([(float, ...)], optional): Translations that each take one side of
            the mesh to the opposite one, such as :obj:`[(1, 0), (0, 1)]` for a unit
            square. The vertices of the two sides must match up to rounding. They are
            joined as by :obj:`weld`, and those sides are no longer a part of the
            boundary. (default: :obj:`None`)
        tol (float, optional): The relative error that the eigenvalues may have, such as
            :obj:`0.02`. Large shapes are then solved faster (see
            :doc:`/solver`). With :obj:`None`, the modes are exact. So are those of a
            :obj:`pos` that requires grad, since the derivative needs them.
            (default: :obj:`None`)

    Example:
        >>> pos = torch.tensor([[2., 0.], [-2., 0.], [0., 1.], [0., -1.]])
        >>> kite = Data(pos=pos, face=torch.tensor([[0, 1, 2], [1, 0, 3]]).T)
        >>> AddMeshEigenbasis(k=4)(kite).eigenbasis['values']
        tensor([[0.0000, 0.3750, 3.0000, 4.5000]])
    """

    # Pickles of release 0.3 lack these two options.
    periodic: Optional[Translations] = None
    tol: Optional[float] = None

    def __init__(
        self,
        k: int = 128,
        cache_dir: CacheDir = None,
        attr_name: str = 'eigenbasis',
        *,
        delaunay: bool = False,
        dtype: torch.dtype = torch.float32,
        weld: Optional[bool] = None,
        dirichlet: Union[bool, str, Sequence[str]] = False,
        mass: str = 'lumped',
        periodic: Optional[Sequence[Sequence[float]]] = None,
        tol: Optional[float] = None,
    ) -> None:
        self.k = positive_int('k', k)
        self.cache_dir = check_cache_dir(cache_dir)
        self.attr_name = attr_name
        self.delaunay = bool(delaunay)
        self.dtype = check_dtype(dtype)
        if weld is not None and not isinstance(weld, (bool, np.bool_)):
            raise ValueError(
                f"'weld' must be True, False or None (got {weld!r:.40}). It takes no "
                f"tolerance: round 'pos' to join vertices that are merely close."
            )
        if not isinstance(mass, str) or mass not in ('lumped', 'consistent'):
            raise ValueError(
                f"'mass' must be 'lumped' or 'consistent' (got {mass!r:.40}). For "
                f"masses of your own, use 'matrix_eigenbasis'."
            )
        if delaunay and mass == 'consistent':
            raise ValueError(
                'The intrinsic Delaunay Laplacian has no consistent mass. Leave out '
                "'delaunay' or 'mass'."
            )
        self.weld = None if weld is None else bool(weld)
        self.dirichlet = _check_dirichlet(dirichlet)
        self.mass = mass
        self.tol = check_tol(tol)
        self.periodic = read_translations(periodic)
        if delaunay and self.periodic:
            raise ValueError(
                "'delaunay' cannot flip the edges along periodic sides. Leave out "
                "'delaunay' or 'periodic'."
            )

    def forward(self, data: Data) -> Data:
        # A backward pass reads the cells later, so it needs its own copy of them.
        pos = getattr(data, 'pos', None)
        is_tied = isinstance(pos, torch.Tensor) and varies(pos)
        shape = read_shape(data, copy=is_tied)
        check_basis_size(len(shape.pos), self.k)
        laplacian = choose_laplacian(
            data,
            shape,
            delaunay=self.delaunay,
            mass=self.mass,
            weld=self.weld,
            dirichlet=self.dirichlet,
            periodic=self.periodic,
        )
        data = batchable(data)
        tol = None if is_tied else self.tol
        options = self.k, self.dtype, data.pos.device, self.cache_dir, tol
        solve = partial(mesh_eigenbasis, laplacian, *options)
        data[self.attr_name] = tie_to_positions(solve, data.pos, laplacian)
        return data

    def __repr__(self) -> str:
        # PyG compares this text to tell whether a processed data set is outdated.
        options = ''.join(
            f', {name}={getattr(self, name)!r}'
            for name, default in _DEFAULTS.items()
            if getattr(self, name) != default
        )
        return (
            f'{self.__class__.__name__}(k={self.k}, cache_dir={self.cache_dir!r}, '
            f'attr_name={self.attr_name!r}, delaunay={self.delaunay}, '
            f'dtype={self.dtype}{options})'
        )


def _check_dirichlet(dirichlet: Any) -> Union[bool, str, tuple[str, ...]]:
    """Returns the option as a flag, as one name, or as a sorted tuple of names."""
    if isinstance(dirichlet, (bool, np.bool_)):
        return bool(dirichlet)
    names = dirichlet if isinstance(dirichlet, (list, tuple, set)) else [dirichlet]
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError(
            f"'dirichlet' must be True, False, a name or a list of names (got "
            f"{dirichlet!r:.40}). Store a mask as 'data.fixed', and pass "
            f"dirichlet='fixed'."
        )
    distinct = sorted(set(map(str, names)))
    return distinct[0] if len(distinct) == 1 else tuple(distinct)
