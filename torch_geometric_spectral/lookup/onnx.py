"""The basis in an export to ONNX, where it becomes a constant of the file.

An export runs the model on an *example*, which is the input that the user supplies. To
find the basis we need the values of its tensors, but the exporters hide them, and only
private parts of torch give them back. We touch those during an export alone, so that a
change in them cannot break the import of this package.
"""

import operator
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Optional, TypeVar

import torch
from torch import Tensor
from torch.fx.node import Node, map_aggregate, map_arg

from ..basis.basis import Basis, BlockMatrix
from ..basis.cache import basis_cache, digest
from ..basis.stored import BasisDict, read_basis
from .request import Edges, Request

T = TypeVar('T')
# Edge weights that a model computes may differ by this fraction between runtimes.
_ROUNDING = 1e-4


class ConstantBasis(Basis):
    """The basis that ``find_basis`` gives for the example. The file would give wrong
    results on any other graph, so it gets a check that fails there."""

    def __init__(
        self,
        find_basis: Callable[..., Basis],
        x: Tensor,
        edges: Optional[Edges],
        basis: Optional[BasisDict],
        request: Request,
    ) -> None:
        stored = None if basis is None else read_basis(basis)
        if stored is not None and stored.group is not None:
            raise ValueError("ONNX has no ranks. Export with the whole graph's basis.")
        n, device = int(x.size(request.node_dim)), x.device

        def find(edges: Optional[Edges], basis: Optional[BasisDict]) -> Basis:
            # 'find_basis' needs only the signal's number of nodes and its device.
            like = torch.empty([1] * request.node_dim + [n], device=device)
            return share_matrices(find_basis(like, edges, basis, request))

        # A tracer turns each size into a tensor, and 'find_basis' needs an int.
        edges = edges and edges._replace(num_nodes=n)
        # This object takes over all attributes of the example's 'Basis'.
        vars(self).update(vars(evaluate(find, edges, basis)))
        sources = [] if stored is None else [stored.stamp]
        if edges is not None and not (stored is not None and stored.is_view):
            sources += [t for t in edges[:2] if t is not None]
        # The check gives 1. We put that into the mass, by which 'analyse' multiplies
        # every signal, so that no runtime can drop the check as unused.
        one = require_constant(sources).to(request.dtype)
        self.mass = one if self.mass is None else self.mass * one


def share_matrices(basis: Basis) -> Basis:
    """Replaces each matrix of the basis by the one that :func:`_shared` gives."""
    basis.vectors, basis.duals = _shared(basis.vectors), _shared(basis.duals)
    basis.gradients = basis.gradients and _shared(basis.gradients)
    return basis


def _shared(matrix: BlockMatrix) -> BlockMatrix:
    """Returns an equal matrix, whose large tensors are the same objects for all layers
    on this basis. The file stores each object once, and so holds only one copy."""

    def once(tensor: Tensor) -> Tensor:
        key = digest(tensor), tensor.device
        return basis_cache.remember('constant', key, tensor.clone, keep=8)

    return matrix._replace(main=once(matrix.main), blocks=once(matrix.blocks))


def evaluate(function: Callable[..., T], *arguments: Any) -> T:
    """Calls ``function`` with the values that its tensors have in the example. It runs
    in a thread of its own, since the exporter records all that its own thread does."""
    value = _values_of_fakes()

    def call() -> T:
        with torch.no_grad():
            return function(*map_aggregate(arguments, value))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


def _values_of_fakes() -> Callable[[Any], Any]:
    """Returns a function that gives a fake tensor's real value.

    ``torch.export`` replaces inputs and buffers by *fake* tensors, which hold no data.
    Such a tensor may be the result of earlier steps of the model, so the function
    replays the steps recorded so far on the real inputs and buffers.
    """
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if (mode := get_proxy_mode()) is None:
        return lambda argument: argument
    tracer: Any = mode.tracer
    values: dict[Node, Any] = {}

    def run(node: Node) -> Any:
        if node not in values:
            if node.op == 'placeholder':
                values[node] = _original(node.meta['val'])
            elif node.op == 'get_attr':
                values[node] = operator.attrgetter(str(node.target))(tracer.root)
            else:
                args, kwargs = map_arg((node.args, node.kwargs), run)
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return values[node]

    def value(argument: Any) -> Any:
        tracked = isinstance(argument, Tensor) and tracer.tensor_tracker.get(argument)
        return run(tracked.proxy.node) if tracked else argument

    return value


def _original(fake: Any) -> Tensor:
    """Returns the input, parameter or buffer that a fake tensor was made from."""

    def place(t: Tensor) -> tuple:
        return (
            t.untyped_storage(),
            t.dtype,
            str((t.storage_offset(), t.shape, t.stride())),
        )

    converter = fake.fake_mode.fake_tensor_converter.meta_converter
    for real, number in converter.describer.lookup_tensor.items():
        made = converter.tensor_memo.get(number)
        if (
            made is not None
            and made.layout == torch.strided
            and place(made) == place(fake)
        ):
            return real
    raise ValueError(
        'The exporter hides the values of the graph, so its eigenbasis cannot go into '
        "the ONNX file. Export with 'dynamo=False'."
    )


def require_constant(tensors: list[Tensor]) -> Tensor:
    """Records a step that gives true if the tensors have the example's values, and
    otherwise fails. ONNX has no assertions, so the step indexes a vector of length 1 by
    the number of changed entries. Any change puts the index out of range."""
    changes = []
    for tensor in tensors:
        constant = evaluate(Tensor.clone, tensor)
        if tensor.is_floating_point():
            changed = (tensor - constant).abs() > _ROUNDING * constant.abs()
        else:
            changed = tensor != constant
        changes.append(changed.long().sum())
    index = torch.stack(changes).sum().view(1)
    return index.new_ones(1).index_select(0, index) > 0
