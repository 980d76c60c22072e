"""The arithmetic of ``SpectralUNet`` alone, on tensors that are ready.

``prepare`` pads ``B`` connected meshes to ``n`` vertices and ``k`` modes, and folds
every constant factor into the tables. ``forward`` then has only products, linear maps
and activations, with the network's own parameters. It checks nothing. As in the
network, vector fields have their vertices last, which is the faster order.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data

from torch_geometric_spectral import SpectralUNet
from torch_geometric_spectral.basis.stored import read_basis
from torch_geometric_spectral.filters import Modes, eigenvalue_spline
from torch_geometric_spectral.mesh.edges import mesh_edges
from torch_geometric_spectral.mesh.eigenbasis import check_shape
from torch_geometric_spectral.nn.galerkin_conv import prepare_space

Tables = dict[str, Tensor]
_IDS = 'tail', 'head', 'cell', 'vertex', 'cell_of_corner'


class Ready(NamedTuple):
    x: Tensor  # [B, n, F]
    y: Tensor
    kept: Tensor  # [B, n, 1]: zero in the padding, and one elsewhere.
    tables: Tables


def tables_of(net: SpectralUNet, mesh: Data) -> Tables:
    """Returns the constants of one connected surface without fixed vertices."""
    basis, dtype = mesh.eigenbasis, mesh.x.dtype
    count, mass = int(basis['count']), basis['mass'][:, None]
    value, area = basis['values'][0, :count], mass.sum()
    unit = (4 * math.pi * 64 / area).sqrt()  # This is Weyl's law for 64 modes.
    top = basis['cutoff'].maximum(value[-1])
    modes = Modes(value.sqrt() / unit, top.sqrt() / unit, basis['cutoff'] > 0, 0, 0)
    design = eigenvalue_spline(modes, net.blocks[0].conv.num_knots, 1.0)
    vectors = basis['vectors'][:, :count]
    slopes = 4 / unit * basis['gradients'][..., :count].permute(2, 1, 0)  # [k, 3, n]
    tables = {
        'design': design / (1 + modes.value[:, None] ** 8),
        'vectors': vectors * area.sqrt(),
        'duals': vectors * mass / area.sqrt(),
        'slopes': slopes * area.sqrt(),
    }
    if net.directional:
        tables['sinks'] = slopes * mass[:, 0] / area.sqrt()
    stored = read_basis(basis)
    checked = check_shape(mesh, stored)
    if net.local:
        edges = mesh_edges(mesh.pos, checked, stored, dtype)
        weight = edges.in_units(unit.expand(len(mass)))
        width = 5 if net.directional else 2
        tables |= {'tail': edges.tail, 'head': edges.head, 'edge': weight[:, :width]}
    if net.medium:
        space = prepare_space(mesh, checked, stored, dtype)
        is_corner = space.around[..., None] < space.cell.size(1)
        tables |= {
            'cell': space.cell.t(),
            'vertex': space.vertex,
            'cell_of_corner': space.around.clamp(max=space.cell.size(1) - 1),
            'flux': space.flux[..., :count] * is_corner / area.sqrt(),
        }
    return tables


def _padded(tensors: list[Tensor]) -> Tensor:
    """Stacks the tensors, each with zeros after its end in every dimension."""
    shape = [max(sizes) for sizes in zip(*(t.shape for t in tensors))]
    out = tensors[0].new_zeros(len(tensors), *shape)
    for own, tensor in zip(out, tensors):
        own[tuple(map(slice, tensor.shape))] = tensor
    return out


def prepare(meshes: list[Data], tables: list[Tables]) -> Ready:
    """Joins the meshes, with their inputs ``x`` and their targets ``y``."""
    x, y = (_padded([mesh[key] for mesh in meshes]) for key in 'xy')
    kept = _padded([torch.ones_like(mesh.y[:, :1]) for mesh in meshes])
    joined = {}
    for key in tables[0]:
        parts = [own[key] for own in tables]
        if key == 'cell_of_corner':
            counts = torch.tensor([len(own['cell']) for own in tables])
            firsts = counts.cumsum(0) - counts
            joined[key] = torch.cat([p + first for p, first in zip(parts, firsts)])
        elif key in _IDS:
            joined[key] = torch.cat([p + i * x.size(1) for i, p in enumerate(parts)])
        elif key == 'edge':
            joined[key] = torch.cat(parts)
        elif key == 'flux':
            k = joined['design'].size(1)
            joined[key] = torch.cat([F.pad(p, (0, k - p.size(2))) for p in parts])
        else:
            joined[key] = _padded(parts)
    knots = joined['design'].size(2)
    joined['low_pass'] = torch.linspace(2, 1, knots, dtype=x.dtype).view(-1, 1, 1)
    joined['low_pass'][0] = 1
    return Ready(x, y, kept, joined)


def _map(lin: nn.Module, x: Tensor) -> Tensor:
    return F.linear(x, lin.weight, lin.bias)


def _vectors(x: Tensor) -> Tensor:
    """Reads ``[B, n, 3 * F]`` as ``[B, F, 3, n]``."""
    return x.unflatten(2, [3, -1]).permute(0, 3, 2, 1)


def forward(net: SpectralUNet, x: Tensor, tables: Tables) -> Tensor:
    """Returns the output ``[B, n, F]``. Its rows in the padding mean nothing."""
    h = _map(net.lin_in, x)
    for block in net.blocks:
        if block.medium is not None:
            h = h + _medium(block.medium, h, tables)
        h = h + _update(block, h, tables)
    return _map(net.mlp[2], F.gelu(_map(net.mlp[0], h)))


def _update(block: nn.Module, x: Tensor, tables: Tables) -> Tensor:
    b, n, _ = x.shape
    c = tables['duals'].mT.bmm(x)
    if block.flux is not None:
        q = _vectors(_map(block.flux.lin_flux, x)).flatten(2)
        c = c + _map(block.flux.lin_out, q.bmm(tables['sinks'].flatten(2).mT).mT)
    weight = block.conv.weight
    knots = torch.addcmul(weight, tables['low_pass'], weight[:1]).flatten(0, 1)
    h = (tables['design'][..., None] * c[:, :, None]).flatten(2) @ knots

    filtered = tables['vectors'].bmm(h)
    sloped = _map(block.lin_pairs, h)
    if block.drift is not None:
        sloped = torch.cat([sloped, _map(block.lin_carried, h)], dim=-1)
    slopes = sloped.mT.bmm(tables['slopes'].flatten(2)).view(b, -1, 3, n)
    slopes = slopes.split(block.lin_products.in_channels, dim=1)
    products = (slopes[0] * slopes[1]).sum(2).tanh().mT
    out = _map(block.lin, x) + filtered + _map(block.lin_products, products)
    if block.drift is not None:
        velocity = _vectors(_map(block.drift.lin_velocity, x))
        out = out + _map(block.drift.lin_out, (slopes[2] * velocity).sum(2).mT)
    if block.local is not None:
        out = out + _messages(block.local, x + filtered, tables)
    return F.gelu(out)


def _messages(local: nn.Module, x: Tensor, tables: Tables) -> Tensor:
    sent = _map(local.lin_sent, x).flatten(0, 1)
    tail, head = tables['tail'], tables['head']
    steps = sent.index_select(0, head) - sent.index_select(0, tail)
    messages = steps * _map(local.lin_edge, tables['edge'])
    sums = torch.zeros_like(sent).index_add_(0, tail, messages).view(*x.shape[:2], -1)
    return _map(local.lin_out, 2 * (2 * sums).tanh() * (1 + _map(local.lin_gate, x)))


def _medium(medium: nn.Module, x: Tensor, tables: Tables) -> Tensor:
    conv, vectors = medium.conv, tables['vectors']
    log_a = 4 * (_map(conv.lin_medium, x).flatten() / 4).tanh()
    a = _take(_take(log_a, tables['cell']).mean(1).exp(), tables['cell_of_corner'])
    sums = (a[:, None] @ tables['flux']).squeeze(1)
    rows = vectors.new_zeros(len(log_a), vectors.size(2))
    rows = rows.index_add_(0, tables['vertex'], sums).view_as(vectors)
    shift = (conv.root_shift.square() + 1e-3).expand(vectors.size(2)).diag()
    load = tables['duals'].mT @ _map(conv.lin_source, x)
    u = torch.linalg.solve_ex(vectors.mT @ rows + shift, load).result
    return _map(medium.lin_out, vectors @ u)


def _take(values: Tensor, ids: Tensor) -> Tensor:
    return values.index_select(0, ids.flatten()).view_as(ids)
