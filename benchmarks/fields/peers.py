"""The networks that ours is compared with, arranged to be fast on one CPU thread.

Like ours, each has ``prepare``, which turns a batch's meshes into what ``forward``
needs of them. It takes [B, N, F] on one mesh, and [N, F] on a batch of meshes.
"""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from scipy.sparse.linalg import eigsh
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch_geometric.data import Data
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import coalesce, to_scipy_sparse_matrix, to_undirected

from benchmarks.baselines import Matrix, Product, _Chebyshev


def mlp(*sizes: int, act: type[nn.Module] = nn.GELU) -> nn.Sequential:
    layers = [(nn.Linear(a, b), act()) for a, b in itertools.pairwise(sizes)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def joined(meshes: list[Data]) -> tuple[Tensor, Tensor]:
    """The positions and the cells of all the meshes as one."""
    starts = itertools.accumulate((mesh.num_nodes for mesh in meshes), initial=0)
    cells = [mesh.tetra if 'tetra' in mesh else mesh.face for mesh in meshes]
    cells = [ids + start for ids, start in zip(cells, starts)]
    return torch.cat([mesh.pos for mesh in meshes]), torch.cat(cells, dim=1)


def edges(cells: Tensor) -> Tensor:
    pairs = [torch.stack(pair) for pair in itertools.combinations(cells, 2)]
    return to_undirected(torch.cat(pairs, dim=1))


def stiffness(pos: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """The entries of the linear elements' Laplacian, up to a constant factor."""
    sides = (pos[cells[1:]] - pos[cells[0]]).double().transpose(0, 1)
    slopes = sides.inverse().mT
    slopes = torch.cat([-slopes.sum(1, keepdim=True), slopes], dim=1)
    entries = sides.det().abs()[:, None, None] * slopes @ slopes.mT
    index = torch.stack(torch.broadcast_tensors(cells.T[:, :, None], cells.T[:, None]))
    return coalesce(index.flatten(1), entries.flatten().float(), len(pos))


def largest_eigenvalue(index: Tensor, entries: Tensor) -> float:
    """A bound for the normalised Laplacian. Negative weights can lift it above 2."""
    on_diagonal = index[0] == index[1]
    if (entries[~on_diagonal] > 0).float().mean() <= 0.01:
        return 2
    scaled = entries / entries[on_diagonal][index].prod(0).sqrt()
    matrix = to_scipy_sparse_matrix(index, scaled).tocsr()
    return max(2, 1.01 * float(eigsh(matrix, 1, tol=1e-3)[0][0]))


class Pointwise(nn.Module):
    """Residual MLPs of each vertex's inputs. Subclasses add a term to each block."""

    def __init__(self, inputs: int, outputs: int, width: int, layers: int) -> None:
        super().__init__()
        self.lift, self.linear = mlp(inputs, 2 * width, width), nn.Linear(inputs, width)
        self.mlps = nn.ModuleList(mlp(width, 2 * width, width) for _ in range(layers))
        self.output = nn.Linear(width, outputs)

    def prepare(self, meshes: list[Data]) -> Any:
        return None

    def mix(self, layer: int, h: Tensor, graph: Any) -> Tensor:
        return h

    def forward(self, x: Tensor, graph: Any) -> Tensor:
        x = x.movedim(-2, 0).contiguous()
        h = self.lift(x) + self.linear(x)
        for layer, block in enumerate(self.mlps):
            h = self.mix(layer, h, graph)
            h = h + block(h)
        return self.output(h).movedim(0, -2)


class GCN(Pointwise):
    """Each block adds what PyG's ``GCNConv`` computes."""

    def __init__(self, inputs: int, outputs: int, width: int, layers: int) -> None:
        super().__init__(inputs, outputs, width, layers)
        self.lins = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def prepare(self, meshes: list[Data]) -> Matrix:
        pos, cells = joined(meshes)
        return Matrix.from_edges(*gcn_norm(edges(cells), None, len(pos)), len(pos))

    def mix(self, layer: int, h: Tensor, graph: Matrix) -> Tensor:
        return h + self.lins[layer](Product.apply(graph, h))


class Cheb(Pointwise):
    """Each block adds what PyG's ``ChebConv`` computes with the mesh's cotangent
    weights and ``normalization='rw'``, which keeps a constant field constant."""

    def __init__(
        self, inputs: int, outputs: int, width: int, layers: int, hops: int
    ) -> None:
        super().__init__(inputs, outputs, width, layers)
        # With PyG's initial weights, a residual stack starts far too large.
        self.weights = nn.ParameterList(
            torch.randn(hops, width, width) / (2 * math.sqrt(hops * width))
            for _ in range(layers)
        )

    def prepare(self, meshes: list[Data]) -> Matrix:
        pos, cells = joined(meshes)
        index, entries = stiffness(pos, cells)
        on_diagonal = index[0] == index[1]
        degree = entries[on_diagonal]
        top = largest_eigenvalue(index, entries) if len(meshes) == 1 else 2
        weight = 2 / top * entries / degree[index[1]] - on_diagonal.float()
        return Matrix.from_edges(index, weight, len(pos))

    def mix(self, layer: int, h: Tensor, graph: Matrix) -> Tensor:
        return h + _Chebyshev.apply(graph, h, self.weights[layer])


class _SumRows(torch.autograd.Function):
    """Multiplies by a matrix of zeros and ones, given as the bags of its rows and of
    its columns. That is faster than indexing and ``index_add``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: tuple, columns: tuple) -> Tensor:
        ctx.transpose = columns, rows
        out = F.embedding_bag(rows[0], x.detach().flatten(1), rows[1], mode='sum')
        return out.unflatten(1, x.shape[1:]).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _SumRows.apply(grad.contiguous(), *ctx.transpose), None, None


def _bags(rows: Tensor, columns: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Describes for ``_SumRows`` the matrix with ones at these places."""
    return [
        (b[a.argsort(stable=True)], a.bincount().cumsum(0) - a.bincount())
        for a, b in [(rows, columns), (columns, rows)]
    ]


class MeshGraphNets(nn.Module):
    """The network of Pfaff et al. (2021), with one hidden layer in each MLP. The first
    linear map of a message acts on the vertices, before they are sent to the edges."""

    def __init__(
        self, inputs: int, outputs: int, width: int, layers: int, norm: bool
    ) -> None:
        super().__init__()

        def update(size: int) -> nn.Sequential:
            last = nn.LayerNorm(width) if norm else nn.Identity()
            return mlp(size, width, width, act=nn.ReLU).append(last)

        self.node_encoder, self.edge_encoder = update(inputs), update(4)
        self.ends = nn.ModuleList(
            nn.Linear(width, 2 * width, bias=False) for _ in range(layers)
        )
        self.edge_updates = nn.ModuleList(update(width) for _ in range(layers))
        self.node_updates = nn.ModuleList(update(2 * width) for _ in range(layers))
        self.decoder = mlp(width, width, outputs, act=nn.ReLU)

    def prepare(self, meshes: list[Data]) -> tuple:
        """An edge's inputs are its direction and the logarithm of its length, relative
        to the mesh's mean. Lengths span decades on some meshes."""
        pos, cells = joined(meshes)
        target, source = edges(cells)
        vector, ids = pos[source] - pos[target], torch.arange(len(source))
        length = vector.norm(dim=1, keepdim=True)
        direction = F.pad(vector / length, (0, 3 - pos.size(1)))
        features = torch.cat([direction, length.log() - length.log().mean()], dim=1)
        ends = _bags(ids.repeat(2), torch.cat([2 * source, 2 * target + 1]))
        return features, ends, _bags(target, ids)

    def forward(self, x: Tensor, graph: tuple) -> Tensor:
        features, ends, arriving = graph
        h = self.node_encoder(x.movedim(-2, 0).contiguous())
        h = h.view(len(h), -1, h.size(-1))
        e = self.edge_encoder(features)[:, None]
        for lin, edge, node in zip(self.ends, self.edge_updates, self.node_updates):
            both = lin(h).unflatten(2, (2, -1)).transpose(1, 2).flatten(0, 1)
            hidden = (_SumRows.apply(both, *ends) + edge[0](e)).relu_()
            e = e + edge[3](edge[2](hidden))
            h = h + node(torch.cat([_SumRows.apply(e, *arriving), h], dim=-1))
        return self.decoder(h).transpose(0, 1).reshape(*x.shape[:-1], -1)


class _PhysicsAttention(nn.Module):
    """Softly sorts the vertices into slices, and lets the slices attend to each other.
    Linear maps commute with the pooling, so they act on the few slices."""

    def __init__(self, width: int, heads: int, slices: int) -> None:
        super().__init__()
        self.keys, self.values, self.output = (
            nn.Linear(width, width) for _ in range(3)
        )
        self.slices = nn.Linear(width // heads, slices)
        self.qkv = nn.Linear(width // heads, 3 * width // heads, bias=False)
        self.temperature = nn.Parameter(torch.full((heads, 1, 1), 0.5))

    def forward(self, h: Tensor, mask: Tensor | None) -> Tensor:
        heads, width = len(self.temperature), h.size(-1)
        to_slices = self.slices.weight / self.temperature
        weight = to_slices @ self.keys.weight.view(heads, -1, width)
        bias = to_slices @ self.keys.bias.view(heads, -1, 1)
        bias = bias + self.slices.bias[:, None] / self.temperature
        weight = weight.flatten(0, 1).expand(len(h), -1, -1)
        logits = torch.baddbmm(bias.flatten(0, 1), weight, h.mT)
        shares = logits.unflatten(1, (heads, -1)).softmax(2).flatten(1, 2)
        if mask is None:
            total, sums = shares.sum(2, keepdim=True), shares @ h
        else:
            total, sums = shares @ mask, shares @ (h * mask)
        means = (sums / (total + 1e-5)).unflatten(1, (heads, -1))
        tokens = means @ self.values.weight.view(heads, -1, width).mT
        tokens = tokens + self.values.bias.view(heads, 1, -1)
        tokens = F.scaled_dot_product_attention(*self.qkv(tokens).chunk(3, dim=-1))
        tokens = tokens @ self.output.weight.T.view(heads, -1, width)
        return torch.baddbmm(self.output.bias, shares.mT, tokens.flatten(1, 2))


class Transolver(nn.Module):
    """The network of Wu et al. (2024), for irregular meshes."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        width: int,
        layers: int,
        heads: int,
        slices: int,
    ) -> None:
        super().__init__()
        self.lift = mlp(inputs, 2 * width, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        self.attentions = nn.ModuleList(
            _PhysicsAttention(width, heads, slices) for _ in range(layers)
        )
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), mlp(width, width, width))
            for _ in range(layers)
        )
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, outputs))

    def prepare(self, meshes: list[Data]) -> Tensor | None:
        """Marks the rows that are no padding. A batch's meshes have similar sizes."""
        ones = [torch.ones(mesh.num_nodes, dtype=torch.bool) for mesh in meshes]
        return pad_sequence(ones, batch_first=True) if len(meshes) > 1 else None

    def forward(self, x: Tensor, real: Tensor | None) -> Tensor:
        if real is None:
            h, mask = x.view(-1, *x.shape[-2:]), None
        else:
            h, mask = x.new_zeros(*real.shape, x.size(-1)), real[..., None].float()
            h[real] = x
        h = self.lift(h)
        for norm, attention, block in zip(self.norms, self.attentions, self.mlps):
            h = h + attention(norm(h), mask)
            h = h + block(h)
        out = self.output(h)
        return out.view(*x.shape[:-1], -1) if real is None else out[real]
