"""A training step of SpectralUNet on new batches, beside its bare products."""

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch_geometric.data import Batch, Data

from benchmarks.fields import plates
from benchmarks.harness import Row, Run, print_table
from torch_geometric_spectral import AddMeshEigenbasis, SpectralUNet, basis_cache

from . import bare

INPUTS, OUTPUTS = 18, 2  # The plates of benchmarks/fields have so many channels.
_WARM_UP = 1  # So many first steps are not timed.


class Case(NamedTuple):
    spacings: tuple[float, ...]  # The data set has one plate for each.
    batch: int
    width: int
    k: int
    steps: int


_SMALL, _LARGE = (0.05,) * 48, (0.0072, 0.0077, 0.0083, 0.009, 0.0098)
CASES = {
    '4 small': Case(_SMALL, 4, 16, 32, 100),
    '16 small': Case(_SMALL, 16, 16, 32, 30),
    '4 large': Case(_LARGE, 4, 32, 64, 5),
}
NETWORKS: dict[str, Row] = {
    'default': {},
    'directional': {'directional': True},
    'directional, local': {'directional': True, 'local': True},
    'medium': {'medium': True},
}


@functools.cache
def data_set(spacings: tuple[float, ...], k: int) -> list[Data]:
    """Returns plates with their own holes, their bases, and random fields."""
    rng, meshes = np.random.default_rng(0), []
    for spacing in spacings:
        cells = plates.triangulate(plates.random_holes(rng), spacing)
        pos, face = torch.tensor(cells.p.T).float(), torch.tensor(cells.t).long()
        x, y = (torch.randn(len(pos), width) for width in (INPUTS, OUTPUTS))
        mesh = Data(pos=pos.contiguous(), face=face, x=x, y=y)
        meshes.append(AddMeshEigenbasis(k)(mesh))
    return meshes


def our_step(net: SpectralUNet, batch: Data) -> None:
    (net(batch.x, batch) - batch.y).square().sum().backward()


def bare_step(net: SpectralUNet, groups: list[bare.Ready]) -> None:
    for x, y, kept, tables in groups:
        (bare.forward(net, x, tables) * kept - y).square().sum().backward()


def measure(case: Case, options: Row) -> Row:
    """The steps take turns on each batch, and no batch comes twice."""
    torch.manual_seed(0)
    meshes = data_set(case.spacings, case.k)
    net = SpectralUNet(INPUTS, case.width, OUTPUTS, **options)
    tables = [bare.tables_of(net, mesh) for mesh in meshes]
    alone = [bare.prepare([mesh], [own]) for mesh, own in zip(meshes, tables)]
    basis_cache.clear()
    drawn: dict[tuple[int, ...], None] = {}
    while len(drawn) < _WARM_UP + case.steps:
        drawn[tuple(torch.randperm(len(meshes))[: case.batch].tolist())] = None

    seconds = defaultdict(list)

    def timed(name: str, step: functools.partial) -> None:
        net.zero_grad()
        start = time.process_time()
        step()
        seconds[name].append(time.process_time() - start)

    for ids in drawn:
        chosen = [meshes[i] for i in ids]
        batch = Batch.from_data_list(chosen)
        timed('new', functools.partial(our_step, net, batch))
        padded = bare.prepare(chosen, [tables[i] for i in ids])
        timed('padded', functools.partial(bare_step, net, [padded]))
        timed('known', functools.partial(our_step, net, batch))
        timed('in turn', functools.partial(bare_step, net, [alone[i] for i in ids]))
    times = {name: np.array(s[_WARM_UP:]) for name, s in seconds.items()}
    peer = min('padded', 'in turn', key=lambda name: np.median(times[name]))
    return {
        'vertices': [f(mesh.num_nodes for mesh in meshes) for f in (min, max)],
        'ms': {name: round(1e3 * np.median(t), 2) for name, t in times.items()},
        'peer': peer,
        'quartiles': {
            name: [round(q, 2) for q in statistics.quantiles(times[name] / times[peer])]
            for name in ('new', 'known')
        },
    }


def main(argv: Sequence[str] | None = None) -> None:
    run, table = Run('field_step', __doc__, argv), []
    for shapes, case in CASES.items():
        if run.quick:
            spacings = tuple(max(spacing, 0.04) for spacing in case.spacings[:16])
            case = case._replace(spacings=spacings, steps=2)
        for network, options in NETWORKS.items():
            if row := run.row(f'{shapes}: {network}', measure, case, options):
                ms, quartiles = row['ms'], row['quartiles'].values()
                table.append(
                    [shapes, network, f'{ms["new"]:,.1f} ms']
                    + [f'{ms[row["peer"]]:,.1f} ms, {row["peer"]}']
                    + ['{1:.2f} ({0:.2f} to {2:.2f})'.format(*q) for q in quartiles]
                )
    header = ['Batch', 'Network', 'Step', 'Bare products', 'Ratio']
    print_table([*header, 'Ratio on a known batch'], table)


if __name__ == '__main__':
    main()
