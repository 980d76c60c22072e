"""How the package meets torch's scripts, compilers and function transforms.

Code is *eager* when Python simply runs it, and *recorded* when TorchScript,
``torch.compile``, ``torch.export`` or a tracer turns it into a program. A recorder
cannot follow Python whose shapes depend on the values in a tensor. We therefore wrap
such Python in a *custom op*, which the program calls by name without looking inside.
Saved programs hold each custom op's name and schema, so these must never change.
"""

import contextlib
from collections.abc import Callable
from typing import Any, Optional, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.func import debug_unwrap

T = TypeVar('T')
NAMESPACE = 'torch_geometric_spectral'
_library = torch.library.Library(NAMESPACE, 'FRAGMENT')


def register(schema: str, function: Callable, fake: Optional[Callable] = None) -> None:
    """Makes ``function`` a custom op. ``fake`` takes the same arguments and returns
    empty tensors of the result's shapes, which is all that a compiler gets to see.
    Without ``fake``, compilers and autograd follow the steps of ``function`` itself."""
    # Our custom ops read values on the host, which a CUDA graph cannot replay.
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
    name = _library.define(schema, tags=tags)
    if fake is None:
        _library.impl(name, function, 'CompositeImplicitAutograd')
    else:
        _library.impl(name, function, 'CompositeExplicitAutograd')
        torch.library.register_fake(f'{NAMESPACE}::{name}', fake, lib=_library)


def dynamic_size() -> Any:
    """Returns a size that depends on the data, for use in a custom op's ``fake``."""
    # torch's public 'new_dynamic_size' would cause a graph break in 'torch.compile',
    # unless the user had set a global flag.
    from torch._library.fake_impl import allocate_size

    return allocate_size(torch.library.get_ctx()._shape_env)


def is_eager() -> bool:
    """Whether Python simply runs the code, with nothing recording it."""
    return not (
        torch.jit.is_scripting()
        or torch.compiler.is_compiling()
        or torch.jit.is_tracing()
    )


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Whether ``torch.export`` or a tracer records the code. The decorator keeps the
    answer false under ``torch.compile``, where torch 2.8 would say yes."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


@torch.compiler.assume_constant_result
def is_exporting_onnx() -> bool:
    if torch.jit.is_scripting():
        return False
    else:
        return not is_eager() and torch.onnx.is_in_onnx_export()


def in_func_transform() -> bool:
    """Whether the code runs inside a transform of ``torch.func``, such as ``grad`` or
    ``vmap``. These wrap each new tensor, and NumPy cannot read a wrapped tensor."""
    probe = torch.empty(0)
    return debug_unwrap(probe) is not probe


def varies(*tensors: Optional[Tensor]) -> bool:
    """Whether one of the tensors is not a constant: a derivative is taken with respect
    to it, in reverse or forward mode, or ``vmap`` maps over it."""
    eager = is_eager()
    for tensor in tensors:
        while tensor is not None:
            if tensor.requires_grad and torch.is_grad_enabled():
                return True
            if not eager:
                break
            # Each transform of 'torch.func' adds a wrapper, and we look under them all.
            inner = debug_unwrap(tensor, recurse=False)
            # The wrapper of 'vmap' hides a dimension, and forward mode adds a tangent.
            if inner.dim() != tensor.dim() or unpack_dual(tensor).tangent is not None:
                return True
            tensor = None if inner is tensor else inner
    return False


def as_constant(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function that reads the values of its tensors, as NumPy does. Inside
    ``torch.func``, the function gets plain tensors in place of the wrapped ones, and no
    derivative passes through it."""
    if not in_func_transform():
        return function(*arguments)
    return _Constant.apply(function, *arguments)()


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Returns a tensor's values on the host, inside ``torch.func`` too."""
    return as_constant(lambda plain: plain.numpy(force=True), tensor)


class _Constant(torch.autograd.Function):
    """Implements ``as_constant``, since ``torch.func`` unwraps the arguments of an
    autograd function. It would also wrap the tensors of the result, so
    ``forward`` hides the result in a closure."""

    @staticmethod
    def forward(function: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        result = function(*arguments)
        return lambda: result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Any) -> None:
        pass

    @staticmethod
    def jvp(*_: Any) -> None:
        pass

    @staticmethod
    def vmap(*_: Any) -> None:
        raise ValueError(
            "'vmap' cannot map over edges or eigenbases. Join the graphs into a "
            "'Batch' instead."
        )


class LinearMap(torch.autograd.Function):
    """Gives a linear function all its derivatives, if its transpose is known.

    ``LinearMap.apply(x, function, False, *tensors)`` returns
    ``function(x, False, *tensors)``. If ``function`` gets ``True`` in place of
    ``False``, it must apply the transposed map. The map acts on the first dimension of
    ``x``. The ``tensors`` describe the map, and are constants. Unlike a custom op, this
    works in forward mode and in ``torch.func``.
    """

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        x, function, transposed, *tensors = arguments
        return function(x, transposed, *tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        _, ctx.function, ctx.transposed, *tensors = inputs
        ctx.save_for_forward(*tensors)
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        rest = ctx.function, not ctx.transposed, *ctx.saved_tensors
        return LinearMap.apply(grad, *rest), *[None] * len(rest)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return LinearMap.apply(
            tangent, ctx.function, ctx.transposed, *ctx.saved_tensors
        )

    @staticmethod
    def vmap(info: Any, dims: tuple, x: Tensor, *rest: Any) -> tuple:
        return LinearMap.apply(x.movedim(dims[0], 1), *rest), 1


def sparse_product(x: Tensor, transposed: bool, *matrices: Tensor) -> Tensor:
    """Multiplies ``x`` by a sparse matrix, or by its transpose. ``matrices`` holds the
    three CSR tensors of the matrix, and then those of the transpose if that is used.

    Each row of the result is a weighted sum of rows of ``x``. That is what
    ``embedding_bag`` computes, and faster than torch's sparse tensors do.
    """
    rowptr, col, value = matrices[3:] if transposed else matrices[:3]
    if x.numel() == 0:
        return x.new_zeros(len(rowptr) - 1, *x.shape[1:])
    # 'embedding_bag' is slower on a tensor that requires grad.
    rows = (x.detach() if x.requires_grad else x).reshape(len(x), -1).contiguous()
    out = F.embedding_bag(
        col,
        rows,
        rowptr,
        mode='sum',
        per_sample_weights=value,
        include_last_offset=True,
    )
    return out if x.dim() == 2 else out.view(len(out), *x.shape[1:])


def without_autocast(like: Tensor) -> Any:
    """Returns a context in which products on this tensor's device keep their dtype."""
    if torch.is_autocast_enabled(like.device.type):
        return torch.autocast(like.device.type, enabled=False)
    return contextlib.nullcontext()


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Returns ``a @ b``, at the precision of ``a`` and ``b`` even under autocast."""
    if torch.jit.is_scripting():  # A script needs a custom op to turn autocast off.
        return torch.ops.torch_geometric_spectral.matmul(a, b)
    else:
        with without_autocast(a):
            return a @ b


register('matmul(Tensor a, Tensor b) -> Tensor', matmul)
