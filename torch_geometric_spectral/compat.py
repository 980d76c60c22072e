"""Lets users load what they saved with an earlier release. No other code needs this.

A pickle names the module of each class, and holds the attributes that its objects had
then. A saved script or export calls custom ops by their names. This module supplies the
modules, attributes and custom ops that have since changed.
"""

import sys
from collections.abc import Callable
from typing import Any, Optional

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.typing import OptTensor

from . import inputs
from .basis.stored import KEYS
from .filters import design_matrix, evaluate, mix, mix_by_ordinal, scale
from .inputs.adjacency import edge_list
from .lookup.find import get_basis
from .lookup.request import Edges, Request
from .mesh.shape import VolumeData
from .nn import spectral_unet
from .nn.field_block import FieldBlock
from .nn.locally_connected_conv import LocallyConnectedConv
from .nn.spatio_spectral_conv import SpatioSpectralConv
from .nn.spectral_bruna_conv import SpectralBrunaConv
from .nn.spectral_net import SpectralNet
from .tracing import matmul, register
from .transforms.add_laplacian_eigenbasis import AddLaplacianEigenbasis
from .transforms.add_mesh_eigenbasis import AddMeshEigenbasis
from .transforms.hierarchical_cluster_pool import HierarchicalClusterPool

# A pickle names each class and function by the module that defined it then. These
# modules have since moved. The package itself exports all that a pickle can want from
# them, so each old name becomes an alias of the package.
_FORMER_MODULES = (
    'basis.build',
    'basis.fourier',
    'basis.mesh_eigenbasis',
    'basis.shards',
    'basis.view',
    'inputs.shape',
    'nn.pool',
    'ranks',
    'ranks.eigenbasis',
    'views',
    'views.shards',
    'views.view',
)
for _module in _FORMER_MODULES:
    sys.modules[f'{__package__}.{_module}'] = sys.modules[str(__package__)]

# Processed data sets name 'VolumeData' by its old path in 'inputs.shape', and users'
# code may do so too. 'torch.load' accepts only paths that are declared safe.
vars(inputs)['shape'] = sys.modules[str(__package__)]
torch.serialization.add_safe_globals(
    [(VolumeData, f'{__package__}.inputs.shape.VolumeData')]
)


def _migrate(cls: Any, upgrade: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Makes unpickling pass an object's attributes through ``upgrade``."""
    restore = getattr(
        cls, '__setstate__', lambda self, state: self.__dict__.update(state)
    )
    cls.__setstate__ = lambda self, state: restore(self, upgrade(state))


# If a pickle is older than an option, the option gets the value that keeps the
# behaviour of that older release.
_WEIGHTS = {'weight_attr': 'edge_weight', 'symmetrize': False}
_SHAPES = {'weld': None, 'dirichlet': False, 'mass': 'lumped'}
_migrate(AddLaplacianEigenbasis, lambda old: _WEIGHTS | {'regularization': 0.0} | old)
_migrate(AddMeshEigenbasis, lambda old: _SHAPES | old)
_migrate(HierarchicalClusterPool, lambda old: _WEIGHTS | {'surface': False} | old)
_migrate(LocallyConnectedConv, lambda old: {'_signal_dim': -2} | old)
_migrate(SpectralNet, lambda old: {'residual': False} | old)
# These layers once had a method 'message_and_aggregate'. Their pickles therefore have
# fuse=True, with which PyG would still try to call it.
_migrate(
    SpectralBrunaConv, lambda old: old | {'fuse': False, 'hops': int(old['local'])}
)
_migrate(SpatioSpectralConv, lambda old: old | {'fuse': False})

# The blocks of 'SpectralUNet' once had another name and no optional terms, and the
# network did not carry values inside from fixed vertices.
vars(spectral_unet)['_Block'] = FieldBlock
_TERMS = {'lin_carried', 'drift', 'flux', 'local', 'medium'}
_FIELDS = {'num_modes': None, 'directional': False, 'local': False, 'medium': False}
_migrate(
    FieldBlock, lambda old: old | {n: None for n in _TERMS - old['_modules'].keys()}
)


def _upgrade_unet(old: dict[str, Any]) -> dict[str, Any]:
    # A deep copy passes through here too. Its buffers must keep their order, since
    # torch pairs the buffers of two models by it.
    buffers = old['_buffers'] | {'extended': old['_buffers'].get('extended')}
    return _FIELDS | old | {'_buffers': buffers}


_migrate(spectral_unet.SpectralUNet, _upgrade_unet)


# A script or export that was saved with format 2 calls the custom op 'resolve', and
# expects 19 tensors: two matrices of five tensors each, six that describe the modes,
# the mass, and two for the sum over ranks. The program never looks into a matrix, but
# only hands it to the custom op 'analyse' or 'synthesise'. So we can give it the
# matrices of 'get_basis', although their arrangement has changed.
def _resolve(
    like: Tensor,
    edge_index: OptTensor,
    edge_weight: OptTensor,
    keys: str,
    tensors: list[Tensor],
    *options: Any,
) -> list[Tensor]:
    if 'duals' in keys.split():
        raise ValueError(
            'This program was saved before bases could have a consistent mass. Save it '
            "again, or use mass='lumped'."
        )
    *before_copy, copy = options
    t = torch.ops.torch_geometric_spectral.get_basis(
        like,
        edge_index,
        edge_weight,
        keys,
        tensors,
        *before_copy,
        'gradients' in keys,
        copy,
    )
    value, band_top, truncated, ordinal, slot, mass, shared, group, *matrices = t
    out = []
    for main, blocks, target, places, buckets in (matrices[:5], matrices[-5:]):
        out += [main, blocks, places, target, buckets]
    kept = torch.ones_like(truncated)  # Format 2 had unused slots, but now all count.
    return [*out, value, band_top, truncated, ordinal, kept, slot, mass, shared, group]


def _multiply(transposed: bool, x: Tensor, *arguments: Any) -> Tensor:
    main, blocks, places, target, buckets, size = arguments
    if blocks.dim() == 1:
        # An export of format 2 may hold a matrix as constants. Its buckets then stand
        # flattened one after another, and have to be padded to one width.
        shapes = buckets.tolist()
        width = max((m for _, _, m in shapes), default=0)
        flat = blocks.split([c * r * m for c, r, m in shapes])
        parts = [
            F.pad(b.view(-1, m), (0, width - m)) for b, (*_, m) in zip(flat, shapes)
        ]
        blocks = torch.cat([blocks.new_zeros(0, width), *parts])
        places = torch.arange(size if transposed else len(x), device=x.device)
    out = torch.ops.torch_geometric_spectral.multiply(
        x.flatten(1), main, blocks, target, places, buckets, size, transposed
    )
    return out.unflatten(1, x.shape[1:])


_MATRIX = (
    '(Tensor x, Tensor main, Tensor blocks, Tensor source, Tensor target, '
    'Tensor buckets, SymInt size) -> Tensor'
)
register(f'analyse{_MATRIX}', lambda *arguments: _multiply(True, *arguments))
register(f'synthesise{_MATRIX}', lambda *arguments: _multiply(False, *arguments))
register(
    'resolve(Tensor like, Tensor? edge_index, Tensor? edge_weight, str keys, '
    'Tensor[] tensors, SymInt k, str? normalization, bool symmetrize, bool copy) '
    '-> Tensor[]',
    _resolve,
)


# A program that was saved with format 1 calls the custom op 'convolve' for the whole
# spectral term of 'SpectralBrunaConv'.
def _convolve(
    x: Tensor,
    weight: Tensor,
    gain: OptTensor,
    edge_index: Tensor,
    edge_weight: OptTensor,
    tensors: list[Tensor],
    k: int,
    normalization: Optional[str],
    multiplier: str,
    lambda_max: Optional[float],
) -> Tensor:
    n, stored = x.size(-2), dict(zip(KEYS, tensors)) or None
    edges = Edges(*edge_list(edge_index, edge_weight, n), n)
    request = Request(k, normalization, x.dtype, x.dim() - 2, x.size(-1))
    basis = get_basis(x, edges, stored, request)
    knots, out = weight if gain is None else gain, basis.analyse(x)
    design = design_matrix(multiplier, basis.modes, len(knots), k, lambda_max)
    if gain is not None:
        out = scale(matmul(out, weight), evaluate(design, gain))
    elif multiplier == 'free':
        out = mix_by_ordinal(out, basis.modes.ordinal, weight)
    else:
        out = mix(out, design, weight)
    return basis.synthesise(out)


def _convolve_backward(grad: Tensor, *arguments: Any) -> list[Tensor]:
    leaves: Any = [
        t if t is None else t.detach().requires_grad_() for t in arguments[:3]
    ]
    with torch.enable_grad():
        out = _convolve(*leaves, *arguments[3:])
    return list(torch.autograd.grad(out, [t for t in leaves if t is not None], grad))


_CONVOLVE = (
    'Tensor x, Tensor weight, Tensor? gain, Tensor edge_index, Tensor? edge_weight, '
    'Tensor[] basis, SymInt k, str? normalization, str kind, float? lambda_max'
)
register(f'convolve({_CONVOLVE}) -> Tensor', _convolve)
register(f'convolve_backward(Tensor grad, {_CONVOLVE}) -> Tensor[]', _convolve_backward)
