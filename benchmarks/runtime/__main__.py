"""Speed and memory, as ratios to peers in the same run. It needs a quiet Linux machine.

The peers replay the settings that ``benchmarks.runtime.tune`` has found.
"""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path

import scipy.stats  # Before torch, so that conda's C++ library is the one loaded.
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.datasets import TUDataset

from ..harness import Row, Run, print_table
from . import layers, peers, problems, solvers, transforms, tune
from .tools import K

TUNED = Path(__file__).parents[1] / 'results' / 'runtime_peers.json'
DENSE = ', dense'  # With random numbers in place of the words.
PEPTIDES_STRIDE = 15  # 1,036 of the molecules.
COPIES, HUGE_K = 38, 16  # Of New York's roads: ten million nodes.


def _under(variable: str) -> str:
    """Keeps apart the rows that were measured with this environment variable."""
    return f', {variable}={os.environ[variable]}' if variable in os.environ else ''


def _tuned(run: Run, name: str, k: int) -> Row:
    if not run.quick:
        return json.loads(TUNED.read_text('utf-8'))[f'{k}/{name}']
    return {
        'exact': tune.exact_values(problems.task(run, name, k)),
        'settings': {name: peer.first_setting() for name, peer in peers.PEERS.items()},
    }


def _compare(run: Run, name: str, k: int) -> Row:
    rounds = 1 if run.quick else 5 if k == K else 2
    return solvers.compare(problems.task(run, name, k), _tuned(run, name, k), rounds)


def _peer_cell(row: Row, peer: str) -> str:
    if peer in row['peers']:
        return f'{row["peers"][peer]["seconds"] / row["ours"]["seconds"]:.1f}×'
    if peer in row['caps']:
        return f'> {row["caps"][peer] / row["ours"]["seconds"]:.1f}×'
    return '–'


def eigenbasis_table(run: Run, k: int) -> None:
    lines, ratios, tuned = [], [], peers.NAMES
    for name in ('Grid', problems.COTANGENT) if run.quick else tune.NAMES:
        if row := run.row(f'eigenbasis/{k}/{name}', _compare, run, name, k):
            ours = row['ours']
            best = min(
                r['seconds'] for peer, r in row['peers'].items() if peer in tuned
            )
            ratios.append(best / ours['seconds'])
            lines.append(
                [
                    name,
                    f'{ours["seconds"]:.3g}',
                    *(_peer_cell(row, peer) for peer in ['PyG', *tuned]),
                    f'{ratios[-1]:.1f}×',
                    f'{ours["error"]:.0e}',
                    f'{ours["bytes"] / row["stored_bytes"]:.1f}×',
                ]
            )
    if lines:
        mean = f'{scipy.stats.gmean(ratios):.1f}×'
        lines.append(['Geometric mean', *[''] * (len(tuned) + 2), mean, '', ''])
        header = [f'k={k}', 'Ours, s', 'PyG', *tuned, 'Best tuned', 'Error', 'Memory']
        print_table(header, lines)


def layer_tables(run: Run) -> None:
    def measure(name: str) -> Row:
        data, x = problems.graph(run, name.removesuffix(DENSE)), None
        if name.startswith('CiteSeer'):
            x = problems.planetoid(run, 'CiteSeer').x
            x = torch.randn_like(x) if name.endswith(DENSE) else x
        rounds = 1 if run.quick else 9 if data.num_nodes > 50_000 else 21
        return layers.one_graph(data, x, rounds)

    wide = ['CiteSeer', f'CiteSeer{DENSE}']
    names = ['Grid'] if run.quick else [*problems.LARGE, *wide]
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


def _print_relative(run: Run, jobs: dict[str, Callable[[], Row]]) -> None:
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
        return measure(load(name), 1 if run.quick else 3 if name == 'Peptides' else 7)

    steps = {'transform': transforms.many_graphs, 'epoch': layers.small_graphs}
    jobs = {
        f'{step}/{name}': functools.partial(job, measure, name)
        for step, measure in steps.items()
        for name in (['MUTAG'] if run.quick else ['PROTEINS', 'Peptides'])
    }
    _print_relative(run, jobs)


def other_table(run: Run) -> None:
    rounds = 1 if run.quick else 3
    busy, cached = ('Grid', 'Grid') if run.quick else ('GitHub', 'Bunny')

    def hierarchy(name: str) -> Row:
        return transforms.hierarchy(problems.graph(run, name), rounds)

    jobs = {
        'surface': lambda: solvers.surface(problems.bunny(run), 128, rounds),
        f'busy/{busy}{_under("OMP_WAIT_POLICY")}': lambda: (
            solvers.beside_a_busy_process(
                problems.task(run, busy, K),
                _tuned(run, busy, K)['exact'],
                2 * rounds - 1,
            )
        ),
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


def scale_table(run: Run) -> None:
    def huge() -> Row:
        roads = problems.graph(run, 'Grid' if run.quick else 'New York')
        return solvers.huge(problems.chained(roads, 3 if run.quick else COPIES, HUGE_K))

    sides, rounds = ((30, 95), 1) if run.quick else ((316, 1000), 2)
    grids = run.row('scaling', solvers.scaling, sides, rounds).get('sizes', {})
    rows = [('Grid', int(nodes), K, row) for nodes, row in grids.items()]
    if row := run.row('huge', huge):
        rows.append(('Roads', row['nodes'], row['k'], row))
    print_table(
        ['Graph', 'Nodes', 'k', 'Seconds', 'Peak GiB', 'Memory'],
        [
            [
                name,
                f'{nodes:,}',
                k,
                f'{row["seconds"]:.3g}',
                f'{row["bytes"] / 2**30:.2f}',
                f'{row["bytes"] / row["stored_bytes"]:.1f}×',
            ]
            for name, nodes, k, row in rows
        ],
    )


def main(run: Run) -> None:
    eigenbasis_table(run, K)
    for table in (layer_tables, data_set_table, other_table):
        table(run)
    if not run.quick:
        eigenbasis_table(run, tune.MORE_MODES)
    scale_table(run)


if __name__ == '__main__':
    main(Run('runtime', __doc__))
