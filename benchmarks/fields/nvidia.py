"""Checks our Transolver and MeshGraphNets against those of ``nvidia-physicsnemo``.

With the same weights they must give the same outputs. The time of a training step shows
which is the stronger peer at equal time.
"""

import time
from collections.abc import Callable, Sequence

import torch
from physicsnemo.models.meshgraphnet import MeshGraphNet
from physicsnemo.models.transolver import Transolver
from torch import Tensor, nn
from torch_geometric.data import Data

from benchmarks.harness import Row, Run

from . import peers
from .tasks import load

Call = Callable[[], Tensor]


def _copy(ours: Sequence[nn.Module], theirs: Sequence[nn.Module]) -> None:
    for target, source in zip(ours, theirs, strict=True):
        for a, b in zip(target.parameters(), source.parameters(), strict=True):
            a.data.copy_(b)


def transolver(x: Tensor, mesh: Data) -> tuple[Call, Call]:
    ours = peers.Transolver(x.size(-1), 2, width=32, layers=3, heads=2, slices=16)
    sizes = dict(n_layers=3, n_hidden=32, n_head=2, mlp_ratio=1, slice_num=16)
    theirs = Transolver(x.size(-1) - 2, 2, 2, use_te=False, **sizes)
    for module in theirs.modules():
        if isinstance(module, nn.Linear):
            module.reset_parameters()  # Its own small weights would hide the attention.
    _copy([ours.lift, ours.output], [theirs.preprocess, theirs.blocks[-1].ln_mlp2])
    for norm, a, mlp, block in zip(
        ours.norms, ours.attentions, ours.mlps, theirs.blocks
    ):
        b = block.Attn
        _copy([norm, mlp, a.output], [block.ln_1, block.ln_mlp1, b.out_linear])
        _copy([a.keys, a.values], [b.in_project_x, b.in_project_fx])
        _copy([a.slices, a.qkv], [b.in_project_slice, b.qkv_project])
    return lambda: ours(x, None), lambda: theirs(x[..., 2:], x[..., :2])


def mesh_graph_nets(x: Tensor, mesh: Data) -> tuple[Call, Call]:
    meshes, x = [mesh] * len(x), x.flatten(0, 1)
    ours = peers.MeshGraphNets(x.size(-1), 2, width=16, layers=8, norm=True)
    coders = 'node_encoder', 'edge_encoder', 'node_decoder'
    sizes = {f'hidden_dim_{part}': 16 for part in (*coders, 'processor')}
    parts = *coders, 'node_processor', 'edge_processor'
    sizes |= {f'num_layers_{part}': 1 for part in parts}
    theirs = MeshGraphNet(x.size(-1), 4, 2, processor_size=8, **sizes)
    _copy(
        [ours.node_encoder, ours.edge_encoder, ours.decoder],
        [getattr(theirs, part) for part in coders],
    )
    blocks = list(theirs.processor.processor_layers)
    _copy(ours.node_updates, blocks[1::2])
    for ends, update, block in zip(ours.ends, ours.edge_updates, blocks[::2]):
        first, *rest = block.parameters()
        edge, source, target = first.chunk(3, dim=1)
        ends.weight.data.copy_(torch.cat([source, target]))
        for a, b in zip(update.parameters(), [edge, *rest], strict=True):
            a.data.copy_(b)
    graph, edges = ours.prepare(meshes), peers.edges(peers.joined(meshes)[1]).flip(0)
    data = Data(edge_index=edges, num_nodes=len(x))
    return lambda: ours(x, graph), lambda: theirs(x, graph[0], data)


def compare(ours: Call, theirs: Call) -> Row:
    gap = ((ours() - theirs()).norm() / theirs().norm()).item()
    seconds = torch.zeros(15, 2)
    for pair in seconds:
        for i, call in enumerate([ours, theirs]):
            start = time.process_time()
            call().square().mean().backward()
            pair[i] = time.process_time() - start
    mine, other = seconds.median(0).values.tolist()
    return {'difference': gap, 'their time over ours': round(other / mine, 2)}


def main(argv: Sequence[str] | None = None) -> None:
    run = Run('fields', __doc__, argv)
    meshes, x, _, _ = load('plates', run).train
    torch.manual_seed(0)
    for name, pair in {
        'Transolver': transolver,
        'MeshGraphNets': mesh_graph_nets,
    }.items():
        calls = pair(x[0].repeat(4, 1, 1), meshes[0])
        print(run.row(f'physicsnemo/{name}', compare, *calls))


if __name__ == '__main__':
    main()
