"""The transform that stores a hierarchy. ``hierarchy/build.py`` computes it."""

import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any, Optional, Union

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.data.datapipes import functional_transform

from ..basis.disk import CacheDir, check_cache_dir
from ..checks import check_normalization, positive_int
from ..hierarchy.build import graph_levels, shape_levels
from ..hierarchy.covering import covering
from ..hierarchy.custom import Method, custom
from ..hierarchy.matching import matching
from ..inputs.graph import Graph
from .graph_transform import GraphTransform

_MOST_LEVELS = 256  # A larger 'num_levels' is taken for a mistake, and refused.


@functional_transform('hierarchical_cluster_pool')
class HierarchicalClusterPool(GraphTransform):
    r"""Stores the multiscale clustering from the `"Spectral Networks and Locally
    Connected Networks on Graphs" <https://arxiv.org/abs/1312.6203>`_ paper on the
    graph (functional name: :obj:`hierarchical_cluster_pool`).

    Each level partitions the one below into connected clusters, and sums the
    weights between them. Step to the next level with :func:`coarsen`. Or read any
    level with :func:`get_level`, and move features with
    :func:`cluster_pool` and :func:`cluster_unpool`.

    Args:
        num_levels (int, optional): The number of coarse levels, up to 256.
            (default: :obj:`2`)
        ratio (float or [float], optional): For :obj:`"matching"`, the fraction of
            nodes that a level keeps, rounded up. Each component keeps at least
            one. One number, or one for each level. (default: :obj:`0.5`)
        method (str or callable, optional): :obj:`"matching"` merges along heavy
            edges, by normalised cut. :obj:`"covering"` is the paper's
            :math:`\epsilon`-covering. A function takes
            :obj:`(edge_index, edge_weight, num_nodes)` and returns each node's
            cluster. Clusters that are not connected are split, with a warning.
            (default: :obj:`"matching"`)
        eps (float or [float], optional): For :obj:`"covering"`. A neighbour joins
            a node's cluster only if their edge weighs more than this fraction of the
            node's degree. With :obj:`None`, any neighbour may join. One number, or one
            for each level. (default: :obj:`None`)
        k (int, optional): If given, each coarse level gets an eigenbasis with
            this many modes. (default: :obj:`None`)
        normalization (str, optional): The Laplacian of those bases, :obj:`"sym"`
            or :obj:`None`. (default: :obj:`"sym"`)
        cache_dir (str or os.PathLike, optional): A folder in which those bases are
            kept between runs. (default: :obj:`None`)
        attr_name (str, optional): The attribute that holds the hierarchy.
            (default: :obj:`"hierarchy"`)
        weight_attr (str, optional): The attribute that holds the edge weights,
            such as :obj:`"edge_attr"`. An :obj:`adj_t` carries its own. With
            :obj:`None`, every edge weighs 1. (default: :obj:`"edge_weight"`)
        symmetrize (bool, optional): If :obj:`True`, takes a directed graph, and
            uses :math:`(\mathbf{W} + \mathbf{W}^{\top}) / 2`. The graph itself is
            left as it is. (default: :obj:`False`)
        surface (bool or str, optional): If :obj:`True`, coarsens the mesh or point
            cloud whose :class:`AddMeshEigenbasis` is in :obj:`data.eigenbasis`, or in
            the attribute of this name. Edges are not read, clusters get similar areas,
            and means are taken by area. Each level gets a basis that holds its
            clusters' areas, and the surface's first :obj:`k` modes (by default all)
            with their eigenvalues and gradients. Modes that vary too fast for the
            clusters are dropped. (default: :obj:`False`)

    Example:
        >>> from torch_geometric_spectral import cluster_pool, get_level
        >>> path = torch.tensor([[0, 1, 1, 2, 2, 3], [1, 0, 2, 1, 3, 2]])
        >>> data = Data(x=torch.tensor([[1.], [2.], [3.], [4.]]), edge_index=path)
        >>> level = get_level(HierarchicalClusterPool()(data), 0)
        >>> cluster_pool(data.x, level)
        tensor([[2.],
                [4.]])
    """

    def __init__(
        self,
        num_levels: int = 2,
        ratio: Union[float, Sequence[float]] = 0.5,
        method: Union[str, Method] = 'matching',
        eps: Union[float, Sequence[Optional[float]], None] = None,
        k: Optional[int] = None,
        normalization: Optional[str] = 'sym',
        cache_dir: CacheDir = None,
        attr_name: str = 'hierarchy',
        *,
        weight_attr: Optional[str] = 'edge_weight',
        symmetrize: bool = False,
        surface: Union[bool, str] = False,
    ) -> None:
        super().__init__(weight_attr, symmetrize)
        if not callable(method) and method not in ('matching', 'covering'):
            raise ValueError(
                f"'method' must be 'matching', 'covering' or a function (got "
                f'{method!r}).'
            )
        if eps is not None and method != 'covering':
            raise ValueError("'eps' is for method='covering'. Set that, or drop 'eps'.")
        self.num_levels = positive_int('num_levels', num_levels, most=_MOST_LEVELS)
        self.ratio = _fractions('ratio', ratio, self.num_levels)
        if self.ratio != 0.5 and method != 'matching':
            raise ValueError(
                "'ratio' is for method='matching'. Set that, or drop 'ratio'."
            )
        self.method = method
        self.eps = _fractions('eps', eps, self.num_levels)
        self.k = None if k is None else positive_int('k', k)
        self.normalization = check_normalization(normalization)
        self.cache_dir = check_cache_dir(cache_dir)
        self.attr_name = attr_name
        self.surface = surface
        if surface and (self._changed_options() or normalization != 'sym' or cache_dir):
            raise ValueError(
                'The levels of a surface need no edges and no solve. Leave out '
                "'weight_attr', 'symmetrize', 'normalization' and 'cache_dir'."
            )
        if k is None and (normalization != 'sym' or cache_dir):
            raise ValueError(
                "'normalization' and 'cache_dir' are for the levels' eigenbases, and "
                "without 'k' there are none. Set 'k', or drop them."
            )

    def forward(self, data: Data) -> Data:
        if not isinstance(data, Data):
            raise ValueError(
                f"A hierarchy needs a 'Data' object (got {type(data).__name__}). "
                f"Convert a heterogeneous graph with 'to_homogeneous()'."
            )
        arguments = data, partial(self._cluster, data), self.num_levels, self.k
        if self.surface:
            name = self.surface if isinstance(self.surface, str) else 'eigenbasis'
            data[self.attr_name] = shape_levels(*arguments, name)
        else:
            data[self.attr_name] = graph_levels(
                *arguments,
                weight_attr=self.weight_attr,
                symmetrize=self.symmetrize,
                normalization=self.normalization,
                cache_dir=self.cache_dir,
            )
        return data

    def _cluster(
        self,
        data: Data,
        graph: Graph,
        i: int,
        device: torch.device,
        area: Optional[np.ndarray],
    ) -> np.ndarray:
        """Returns the clusters of level ``i``, by the chosen method."""
        if callable(self.method):
            return custom(graph, self.method, device, data.batch is not None)
        value = self.ratio if self.method == 'matching' else self.eps
        value = value[i] if isinstance(value, list) else value
        if self.method == 'covering':
            return covering(graph, value)
        if area is None or len(area) == 0:
            return matching(graph, value)
        # A vertex in no cell has no area and cannot merge, so the ratio is applied only
        # to the other vertices. Dividing by the mean area removes the shape's scale.
        stray = np.mean(area == 0)
        return matching(graph, stray + value * (1 - stray), area / area.mean())

    def __repr__(self) -> str:
        # PyG compares this text to tell whether a processed data set is outdated.
        surface = f', surface={self.surface!r}' if self.surface else ''
        return (
            f'{self.__class__.__name__}(num_levels={self.num_levels}, '
            f'ratio={self.ratio}, method={_name(self.method)}, eps={self.eps}, '
            f'k={self.k}, normalization={self.normalization!r}, '
            f'cache_dir={self.cache_dir!r}, attr_name={self.attr_name!r}'
            f'{self._changed_options()}{surface})'
        )


def _fractions(name: str, value: Any, num_levels: int) -> Any:
    """Returns the option ``ratio`` or ``eps`` as one float or as a list with one for
    each level, or refuses it."""

    def check(item: Any) -> Optional[float]:
        if name == 'eps' and item is None:
            return None
        if isinstance(item, numbers.Real) and not isinstance(item, bool):
            if 0 < float(item) <= 1 or (name == 'eps' and item == 0):
                return float(item)
        least = 'from 0' if name == 'eps' else 'above 0'
        raise ValueError(f"'{name}' must be a fraction {least} up to 1 (got {item!r}).")

    if np.ndim(value) == 0:
        return check(value)
    if len(value) != num_levels:
        raise ValueError(
            f"'{name}' has {len(value)} entries, but there are {num_levels} levels. "
            f'Give one number, or one for each level.'
        )
    return [check(item) for item in value]


def _name(method: Any) -> str:
    """Returns a method's name for ``repr``. A function's own ``repr`` holds its address
    in memory, which would make a processed data set look outdated in every run."""
    if isinstance(method, str):
        return repr(method)
    if hasattr(method, 'func'):  # It was made by 'functools.partial'.
        return f'{_name(method.func)}(*{method.args}, **{method.keywords})'
    named = method if hasattr(method, '__qualname__') else type(method)
    return f'{named.__module__}.{named.__qualname__}'
