"""The reader of a stored basis, and the typed record that it returns.

On ``Data`` a basis is a dictionary of plain tensors, so that PyG can batch, move and
save it. Which keys it has depends on where it came from. :func:`read_basis` turns it
into a ``StoredBasis``, so that the code that uses a basis need not look for keys.

The basis of a graph usually has only the first six fields. A *shape* is a mesh, a point
cloud or a volume. A *view* lets a layer use a whole graph's basis on a sample of its
nodes or edges.
"""

from collections.abc import Mapping
from typing import Any, Dict, NamedTuple, Optional

import numpy as np
import torch
from torch import Tensor

from ..inputs.store import decode_weight_attr
from ..laplacians.graph import GraphOptions
from ..laplacians.laplacian import Flag, Kind
from ..tracing import to_numpy
from .stamp import offsets, read_stamp

BasisDict = dict[str, Tensor]

# Every basis has these keys. Exported programs depend on their order.
KEYS = ('vectors', 'values', 'count', 'component', 'cutoff', 'stamp')

# The keys in these three lists hold a row for each node, for each component and for
# each graph, respectively. A view of some nodes copies the rows that it needs.
NODE_KEYS = ('vectors', 'duals', 'mass', 'gradients', 'normals')
COMPONENT_KEYS = ('values', 'count', 'cutoff')
GRAPH_KEYS = ('regularization',)

_GRAPH_CURE = (
    "Apply 'AddLaplacianEigenbasis' again after each step that changes the graph (such "
    "as 'RandomLinkSplit' or 'subgraph'). Or leave out 'basis', as you must if the "
    "weights are learned. Under edge dropout or sampling, pass a 'basis_view' of the "
    "training graph's basis: a view of the full graph's would leak held-out links."
)
_SHAPE_CURE = (
    "Apply 'AddMeshEigenbasis' or 'matrix_eigenbasis' again, after every step that "
    "changes the nodes. For some of the nodes, pass 'basis_view(basis, nodes)'."
)
CELL_VALUES = (
    'If these are cell values, bring them to the vertices first, with '
    "'cells_to_vertices(x, data)'."
)


class StoredBasis(NamedTuple):
    """A basis of ``N`` nodes in ``C`` components, each with at most ``k`` modes.

    The tensors are those of the dictionary, under the same names. Scripts and compiled
    code can read the fields. The methods read values, and so are for eager code.
    """

    vectors: Tensor  # [N, k]: each node's entries in the modes of its own component.
    values: Tensor  # [C, k]: the eigenvalues, ascending, and then zeros.
    count: Tensor  # type: ignore[assignment]  # [C]: the number of kept modes.
    component: Tensor  # [N]: each node's component, counted within its own graph.
    cutoff: Tensor  # [C]: the first dropped eigenvalue, or 0 if none is dropped.
    stamp: Tensor  # [graphs, 5]: see ``stamp.py``.

    # A graph's basis has these if it was made with the options of these names.
    regularization: Optional[Tensor]  # [graphs]
    weight_attr: Optional[Tensor]  # [graphs, bytes]: the name, in UTF-8.

    # A shape or a matrix has a mass matrix M, for which V' M V = I. A view that lists a
    # node twice has a mass too, with which the two copies count as one node.
    mass: Optional[Tensor]  # [N]: the diagonal of M.
    duals: Optional[Tensor]  # [N, k]: the product M V, if M is not diagonal.

    # A shape has these.
    gradients: Optional[Tensor]  # [N, 3, k]: the gradient of each mode at each vertex.
    normals: Optional[Tensor]  # [N, 3]
    # [N, 2]: two distances for each vertex, which tell whether the shape has since been
    # deformed. They also mark copies and fixed vertices: see ``mesh/distances.py``.
    distances: Optional[Tensor]
    # On a coarse level of a hierarchy, the weight that each node of the finer level has
    # in the mean of its cluster.
    share: Optional[Tensor]

    # A view of some nodes has these. ``parts/view.py`` and ``parts/frame.py`` say more.
    origin: Optional[Tensor]  # [C]: each component's row in the whole basis.
    frame: Optional[Tensor]  # [N, k]: the modes, made orthonormal on these nodes.
    estimator: Optional[Tensor]  # [N, k]: estimator' x fits the coefficients of x.

    # If the graph is spread over ranks, each rank's view has these, which
    # ``parts/shard.py`` explains.
    nodes: Optional[Tensor]  # [N]: each row's node in the whole graph.
    # [C]: each component's position among those that span several ranks, or else -1.
    shared: Optional[Tensor]
    # The process group's handle, and then the number of modes of each such component.
    group: Optional[Tensor]
    # The whole graph's stamp, if the edges of all ranks together must match it.
    whole: Optional[Tensor]

    is_view: bool  # Whether it is a view, such as ``basis_view`` returns.
    # Whether its modes must be those of the edges that it is used with. This is false
    # for a view, a shape and a matrix, where the edges serve only the local terms.
    follows_edges: bool

    @property
    def kind(self) -> Kind:
        """The Laplacian that the modes belong to. A view has that of its basis."""
        return Kind(read_stamp(self.stamp).option[0])

    @property
    def options(self) -> GraphOptions:
        """The options that turn a graph's edges into the Laplacian of this basis."""
        taus = {0.0} if self.regularization is None else {*self.regularization.tolist()}
        if len(taus) > 1:
            raise ValueError(
                "The batch's eigenbases differ in 'regularization', so the edges do "
                'not give one Laplacian. Apply one transform to all graphs.'
            )
        stamp = read_stamp(self.stamp)
        normalization = 'sym' if stamp.option[0] == Kind.NORMALIZED else None
        symmetrize = bool((stamp.flags & Flag.SYMMETRIZED).any())
        return GraphOptions(normalization, symmetrize, taus.pop(), self.vectors.dtype)

    @property
    def weight_name(self) -> Optional[str]:
        """The attribute of ``Data`` from which the transform took the edge weights."""
        return decode_weight_attr(self.weight_attr)

    @property
    def fixed(self) -> Optional[Tensor]:
        """The mask of the vertices that a Dirichlet condition fixes. It is ``None``
        unless the basis is that of a whole shape."""
        return None if self.distances is None else self.distances[:, 1].signbit()

    @property
    def cure(self) -> str:
        """The advice for a user whose basis no longer fits the data."""
        return _GRAPH_CURE if self.kind.is_graph else _SHAPE_CURE

    def component_ids(self) -> np.ndarray:
        """Returns each node's row of ``values``. In a batch this differs from
        ``component``, which starts again from 0 in each graph."""
        stamp = read_stamp(self.stamp)
        return to_numpy(self.component) + offsets(stamp.parts, stamp.nodes)

    def choose_component(self, component: Optional[int]) -> int:
        """Checks a user's choice of a component. ``None`` chooses the largest."""
        if component is None and len(self.component) > 0:
            return int(np.bincount(self.component_ids()).argmax())
        if component is None or not 0 <= component < len(self.values):
            raise ValueError(
                f"'component' must count from 0 and be below {len(self.values)}, the "
                f'number of components (got {component}).'
            )
        return component

    def check_signal(self, num_nodes: int, device: torch.device) -> None:
        """Refuses a signal of this size and device, unless it fits the basis."""
        size = self.vectors.size(0)
        is_of_shape = self.gradients is not None and self.share is None
        if size != num_nodes and self.is_view:
            raise ValueError(
                f"The view has {size} nodes, but 'x' has {num_nodes}. Name the node of "
                f"each row of 'x', as in 'basis_view(basis, batch.n_id)'."
                + (f' {CELL_VALUES}' if is_of_shape else '')
            )
        if size != num_nodes and is_of_shape:
            raise ValueError(
                f"The shape has {size} vertices, but 'x' has {num_nodes} rows. "
                f'{CELL_VALUES} Otherwise the eigenbasis is stale, or belongs to '
                f'another shape. {self.cure}'
            )
        if size != num_nodes:
            raise ValueError(
                f'The eigenbasis is stale, or belongs to another graph: it has {size} '
                f"nodes, but 'x' has {num_nodes}. If PyG miscounted the nodes, set "
                f"'data.num_nodes' before the transform. {self.cure}"
            )
        if self.vectors.device != device:
            raise ValueError(
                f"The eigenbasis is on {self.vectors.device}, but 'x' is on {device}. "
                f"Move them together, with 'data.to(device)'."
            )


def is_basis(value: Any) -> bool:
    """Whether any object, such as an attribute of ``Data``, is a stored basis."""
    return isinstance(value, Mapping) and all(map(value.__contains__, KEYS))


def read_basis(basis: Dict[str, Tensor]) -> StoredBasis:
    """Returns the dictionary as a record, or refuses it. It reads no tensor's values,
    so it never waits for a device, and scripts and compiled code can call it too."""
    if not torch.jit.is_scripting():  # A script has checked the type itself.
        if not is_basis(basis):
            raise ValueError(
                "'basis' must be the whole dictionary that 'laplacian_eigenbasis' "
                "returns, or that a transform stores as 'data.eigenbasis'. A coarse "
                "level has one only if 'HierarchicalClusterPool' was given 'k'."
            )
    if basis['vectors'].dim() != 2:
        raise ValueError(
            "The eigenbasis was stacked, as 'DenseDataLoader' does. Batch the graphs "
            "with PyG's 'DataLoader', which joins them into one."
        )
    return StoredBasis(
        basis['vectors'],
        basis['values'],
        basis['count'],
        basis['component'],
        basis['cutoff'],
        basis['stamp'],
        basis.get('regularization'),
        basis.get('weight_attr'),
        basis.get('mass'),
        basis.get('duals'),
        basis.get('gradients'),
        basis.get('normals'),
        basis.get('distances'),
        basis.get('share'),
        basis.get('origin'),
        basis.get('frame'),
        basis.get('estimator'),
        basis.get('nodes'),
        basis.get('shared'),
        basis.get('group'),
        basis.get('whole'),
        is_view='view' in basis,
        follows_edges='view' not in basis and 'mass' not in basis,
    )
