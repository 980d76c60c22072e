"""The layers and transforms, timed beside peers. It needs a quiet machine."""

import functools
import os
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.datasets import TUDataset

from ..harness import Row, Run, print_table
from . import layers, problems, transforms

PEPTIDES_STRIDE = 15  # 1,036 of the molecules.


def _under(variable: str) -> str:
    """Keeps apart the rows that were measured with this environment variable."""
    return f', {variable}={os.environ[variable]}' if variable in os.environ else ''


def layer_tables(run: Run) -> None:
    def measure(name: str) -> Row:
        graph, _, features = name.partition(', ')
        data, x = problems.graph(run, graph), None
        if features:
            x = problems.planetoid(run, graph).x
            x = x.to_sparse_csr() if features == 'sparse' else x
        rounds = 1 if run.quick else 5 if data.num_nodes > 50_000 else 11
        return layers.one_graph(data, x, rounds)

    names = ['Cora, sparse', 'Cora, dense', *problems.LARGE]
    names = names[:1] if run.quick else names
    pages = _under('THP_MEM_ALLOC_ENABLE')
    rows = {name: run.row(f'layer/{name}{pages}', measure, name) for name in names}
    if not all(rows.values()):
        return
    for title, key, unit in ('ms', 'seconds', 1e-3), ('Peak MiB', 'bytes', 2**20):
        lines = [
            [step, *(f'{row[key][step] / unit:,.1f}' for row in rows.values())]
            for step in rows[names[0]][key]
        ]
        print_table([title, *rows], lines)
    times = [row['seconds'] for row in rows.values()]
    lines = [
        [step, *(f'{seconds[step] / seconds["FixedGCN"]:.1f}' for seconds in times)]
        for step in times[0]
    ]
    print_table(["Time over FixedGCN's", *rows], lines)


def _print_relative(run: Run, jobs: dict[str, Callable[[], Row]]) -> None:
    """Prints the time of each row's first step, which is the peer, and the other steps'
    times as multiples of it."""
    lines = []
    for title, job in jobs.items():
        if row := run.row(title, job):
            (first, unit), *rest = row['seconds'].items()
            ratios = ', '.join(f'{step} {value / unit:.3g}×' for step, value in rest)
            lines.append([title, f'{first} {unit * 1e3:,.1f} ms', ratios])
    print_table(['Measurement', 'Time', 'Relative time'], lines)


def data_set_table(run: Run) -> None:
    @functools.cache
    def load(name: str) -> list[Data]:
        if name == 'Peptides':
            return problems.peptides(run, PEPTIDES_STRIDE)
        return list(TUDataset(run.pyg_root('TUDataset', name), name))

    def job(measure: Callable[[list[Data], int], Row], name: str) -> Row:
        # An epoch is short, and its time varies with the shuffling.
        epochs = 15 if name == 'PROTEINS' else 5
        rounds = epochs if measure is layers.small_graphs else 3
        return measure(load(name), 1 if run.quick else rounds)

    steps = {'transform': transforms.many_graphs, 'epoch': layers.small_graphs}
    jobs = {
        f'{step}/{name}': functools.partial(job, measure, name)
        for step, measure in steps.items()
        for name in (['MUTAG'] if run.quick else ['PROTEINS', 'Peptides'])
    }
    _print_relative(run, jobs)


def other_table(run: Run) -> None:
    rounds = 1 if run.quick else 3
    cached = 'Grid' if run.quick else 'Bunny'

    def hierarchy(name: str) -> Row:
        return transforms.hierarchy(problems.graph(run, name), rounds)

    jobs = {
        'disk cache': lambda: transforms.disk_cache(
            problems.graph(run, cached), rounds
        ),
    }
    for name in ['Grid'] if run.quick else ['GitHub', 'New York']:
        jobs[f'hierarchy/{name}'] = functools.partial(hierarchy, name)
    torch.manual_seed(0)
    plane, sphere = torch.rand(400, 2), F.normalize(torch.randn(4096, 3))
    sizes = [
        (plane, 8, 400, (1, 4)),
        (plane, 8, 400, (1, 8)),
        (plane, 8, 100, (8, 8)),
        (sphere, 16, 4096, (1, 1)),
    ]
    for pos, neighbours, n, (a, b) in sizes[2:3] if run.quick else sizes:
        jobs[f'locally connected/{n} nodes, {a} to {b} channels'] = functools.partial(
            layers.locally_connected, pos, neighbours, n, (a, b), 5 * rounds
        )
    _print_relative(run, jobs)


def main(run: Run) -> None:
    for table in (layer_tables, data_set_table, other_table):
        table(run)


if __name__ == '__main__':
    main(Run('runtime', __doc__))
