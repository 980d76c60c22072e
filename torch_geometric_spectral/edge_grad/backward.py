"""Ties the output of a filter to the edge weights, for autograd.

The output is computed in plain torch on a constant basis, which gives it every
derivative with respect to the signal and the parameters. We then add zeros to it that
depend on the weights, and whose backward pass runs ``perturbation.py``. That gives only
the first derivative in reverse mode, so any other derivative to the weights is refused.
"""

import weakref
from collections.abc import Callable
from typing import Any, Optional

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual
from torch.func import debug_unwrap

from ..basis.stored import StoredBasis
from ..filters import Modes
from ..tracing import in_func_transform, varies
from .eigenpairs import Decomposition
from .perturbation import Call, DroppedFilter, weight_gradient

# This applies a filter's response to Fourier coefficients, as a layer's 'respond' does.
Respond = Callable[[Tensor, Modes], Tensor]


def check_derivatives(
    stored: Optional[StoredBasis], *weights: Optional[Tensor]
) -> None:
    """Refuses unsupported derivatives early, before any time goes into a solve."""
    for weight in filter(varies, weights):
        _Refusal.apply(weight)  # This raises in forward mode and under 'vmap'.
    if stored is not None and varies(stored.vectors):
        raise ValueError(
            "This call takes the modes to be a function of the edges, so the basis's "
            'vectors get no derivative. Detach the vectors. Or use no edge mask and no '
            "weights that require grad, and give 'spectral_filter' no 'edge_index'."
        )


def tie_to_weights(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    solved: Decomposition,
    respond: Respond,
    dropped: Optional[DroppedFilter] = None,
) -> Tensor:
    """Returns ``out``, made to pass a gradient on to ``weight``. ``out`` must equal
    ``V respond(V' x) + dropped(x)``, where ``dropped`` filters the modes beyond the
    basis. Both ``out`` and ``x`` have their nodes in the first dimension."""
    one = _Refusal.apply(weight)
    # Inside 'torch.func' there is no gradient to the weights. The factor 'one' changes
    # no value, but raises if that gradient is asked for.
    if debug_unwrap(out) is not out:
        return out * one
    # Adding this zero to a tensor makes it require grad. 'requires_grad_' would make it
    # a leaf, which autograd keeps in memory for as long as the user keeps the loss.
    zero = 0 if in_func_transform() else x.new_zeros((), requires_grad=True)
    out = out + zero
    # The derivatives to the signal and the parameters depend on the weights too, but
    # autograd does not know that, and would give wrong second derivatives. So we
    # multiply the tangent of forward mode and the gradient by 'one', which makes such a
    # second derivative raise.
    primal, tangent = unpack_dual(out)
    out = out if tangent is None else make_dual(primal, tangent * one)
    out.register_hook(
        lambda grad: (
            grad * one if torch.is_grad_enabled() and grad is not None else None
        )
    )

    # We run the response again, with eigenvalues that require grad. The backward pass
    # needs its second derivatives, which the caller's run lacks if it was compiled.
    coefficients, modes = solved.basis.analyse(x) + zero, solved.basis.modes
    modes = modes._replace(value=modes.value + zero, band_top=modes.band_top + zero)
    result = respond(coefficients, modes)

    # 'call' is large, and must be freed after the backward pass even if the user keeps
    # the loss. Autograd frees only saved tensors at that point. So the hook packs
    # 'call' with the tensor that '_Zeros' saves, and all else refers to it weakly.
    call = Call(x.detach().clone(), solved, coefficients, modes, result, dropped)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (t, call), lambda p: p[0]):
        zeros = _Zeros.apply(
            weight, out.new_zeros(()).expand(out.shape), weakref.ref(call)
        )
    return out + zeros


def _refuse(*_: Any, **__: Any) -> Any:
    raise ValueError(
        "Edge weights get only first derivatives, from a plain 'backward' or "
        "'autograd.grad': no second derivatives, and none in forward mode, through "
        "'torch.func' or with 'vectorize=True'. Use a plain call, or detach them."
    )


class _Refusal(torch.autograd.Function):
    """The number 1, as a function of the weights whose every derivative raises."""

    @staticmethod
    def forward(weight: Tensor) -> Tensor:
        return weight.new_ones(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        pass

    backward = jvp = vmap = staticmethod(_refuse)


class _Zeros(torch.autograd.Function):
    """Zeros of the output's shape, whose backward pass gives the weights' gradient."""

    vmap = staticmethod(_refuse)

    @staticmethod
    def forward(weight: Tensor, zeros: Tensor, call: Any) -> Tensor:
        return zeros.view_as(zeros)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        weight, _, ctx.call = inputs
        # This tensor keeps 'call' alive, and tells the gradient's dtype and device.
        ctx.save_for_backward(weight.new_empty(0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Optional[Tensor], ...]:
        (like,), call = ctx.saved_tensors, ctx.call()
        if not is_plain_backward(grad, call.result):
            _refuse()
        with torch.autocast(grad.device.type, enabled=False):
            return torch.from_numpy(weight_gradient(call, grad)).to(like), None, None


def is_plain_backward(*tensors: Tensor) -> bool:
    """Whether a backward pass on these tensors is to give one gradient, of which no
    further derivative will be taken."""
    return not torch.is_grad_enabled() and not any(
        unpack_dual(t).tangent is not None or _is_batched(t) for t in tensors
    )


def _is_batched(grad: Tensor) -> bool:
    """Whether ``vectorize=True`` has made this gradient a batch of gradients. Such a
    tensor has no memory of its own, which is the only public sign of it."""
    try:
        grad.data_ptr()
    except RuntimeError:
        return True
    return False
