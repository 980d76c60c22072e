"""Lets a module that takes a whole ``Data`` object be compiled and exported.

Such a module checks its ``Data`` in Python, which no recorder can follow. Under
``torch.compile`` those checks run between the compiled pieces. An export runs them
once, unrecorded, and all that they find becomes constants of the program. That program
has no custom op, and so runs without this package.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch_geometric.data import Data

from ..basis.stored import StoredBasis, read_basis
from ..lookup.onnx import evaluate, require_constant

T = TypeVar('T')

_GEOMETRY = 'pos', 'face', 'tetra', 'edge_index', 'edge_weight'


def read_stored(data: Any) -> StoredBasis:
    """Returns the basis in ``data``, or refuses anything that has none."""
    if not isinstance(data, Data) or 'eigenbasis' not in data:
        raise ValueError(
            "'data' must be a 'Data' or a 'Batch' with an 'eigenbasis'. Apply "
            "'AddMeshEigenbasis' to a shape, or 'AddLaplacianEigenbasis' to a graph. "
            "If the data set was processed before, open it with 'force_reload=True'."
        )
    return read_basis(data.eigenbasis)


def as_constants(
    read: Callable[..., T], data: Data, x: Tensor, *arguments: Any
) -> tuple[T, Tensor]:
    """Returns ``read(data, *arguments)`` for an export, and the ``x`` to go on with. If
    the mesh or graph is an input of the program, that ``x`` fails for any other than
    the example's, where the constants would be wrong."""
    if torch.compiler.is_dynamo_compiling():
        raise ValueError(
            "A module that takes a 'Data' object cannot be exported with strict=True. "
            "Leave 'strict' out."
        )
    sources = [read_stored(data).stamp, *(data.get(name) for name in _GEOMETRY)]

    def read_copies(items: dict[str, Any], *rest: Any) -> Any:
        # A saved program should not hold slices of larger tensors, so we copy them.
        found: Any = read(Data.from_dict(items), *rest)
        copy = partial(torch.clone, memory_format=torch.contiguous_format)
        return map_aggregate(found, lambda v: copy(v) if isinstance(v, Tensor) else v)

    constants = evaluate(read_copies, data.to_dict(), *arguments)
    one = require_constant([t for t in sources if isinstance(t, Tensor)])
    return constants, x * one.to(x.dtype)


def refuse_script(module: torch.nn.Module) -> None:
    raise ValueError(
        f"'{type(module).__name__}' takes a 'Data' object, so it cannot be scripted. "
        f"Use 'torch.export' on a module that holds the mesh as an attribute, or "
        f"'torch.compile'."
    )
