"""Registers operators with torch.

An operator is opaque to TorchScript, ``torch.compile`` and ``torch.export``, so it
may hold Python whose shapes depend on the data. Saved programs hold its name and
schema, which therefore never change.
"""

import warnings
from collections.abc import Callable
from typing import Optional

import torch
from torch import Tensor
from torch._library.fake_impl import allocate_size

NAMESPACE = 'torch_geometric_spectral'
_library = torch.library.Library(NAMESPACE, 'FRAGMENT')


def register(schema: str, function: Callable, fake: Optional[Callable] = None) -> None:
    """``fake`` gives the shapes of the result. Without it, compilers and autograd
    look through ``function``."""
    # These operators read values on the host, which a CUDA graph cannot replay.
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
    name = _library.define(schema, tags=tags)
    if fake is None:
        _library.impl(name, function, 'CompositeImplicitAutograd')
    else:
        _library.impl(name, function, 'CompositeExplicitAutograd')
        torch.library.register_fake(f'{NAMESPACE}::{name}', fake, lib=_library)


def data_dependent_size() -> int:
    """For ``fake`` functions. The public ``new_dynamic_size`` would break a compiled
    graph here, unless the user set a global flag."""
    return allocate_size(torch.library.get_ctx()._shape_env)


def is_eager() -> bool:
    """Whether the code only runs, with no compiler or tracer recording it."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing())


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if not torch.is_autocast_enabled(a.device.type):
        return a @ b
    with torch.autocast(a.device.type, enabled=False):
        return a @ b


register('matmul(Tensor a, Tensor b) -> Tensor', _matmul)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """``a @ b``, which keeps its precision under autocast."""
    if torch.jit.is_scripting():
        return torch.ops.torch_geometric_spectral.matmul(a, b)
    else:
        return _matmul(a, b)


@torch.compiler.assume_constant_result
def warn(message: str) -> bool:
    """Warns from a forward pass, without breaking a compiled graph."""
    warnings.warn(message, stacklevel=2)
    return True
