"""AC power flow on a European transmission grid, at equal CPU time."""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain, product

import torch
from torch import Tensor
from torch.nn import Module

from torch_geometric_spectral import basis_cache

from ..harness import Row, Run, count_parameters, print_table, setting, spread
from . import peers, spectral
from .grid import Grid, Sample
from .training import Net, Split, scores, train, until, validation_loss

SECONDS, SECONDS_AFTER_DC, SEEDS = 20, 10, 3
REPEAT_BELOW = 0.2  # A model whose trials have a larger error gets only one seed.

Layer = Callable[..., Module]
OURS = [{'blocks': 3, 'lr': 0.03}, {'blocks': 4, 'lr': 0.02}]


def ours(layer: type = spectral.SpatioSpectral, **options: object) -> Layer:
    return partial(layer, k=128, scale=0.1, **options)


# Each model has two trial settings. The defaults are those of 'Net' and 'build'.
MODELS: dict[str, tuple[Layer, list[Row]]] = {
    'GCNConv': (peers.GCN, [{'blocks': 12, 'depth': 1}, {'blocks': 2, 'depth': 24}]),
    'TAGConv': (peers.TAG, [{'hops': 96, 'narrow': 4}, {'hops': 192, 'narrow': 2}]),
    'ChebConv': (peers.Cheb, [{'hops': 96, 'narrow': 4}, {'hops': 144, 'narrow': 2}]),
    'GPSConv': (
        partial(peers.GPS, hops=32),
        [{'attention': 'performer'}, {'attention': 'multihead'}],
    ),
    'ours, no spectral term': (ours(spectral=False), OURS),
    'ours, view': (ours(), OURS),
    'ours, view and edge_dim': (ours(edge_dim=3), OURS),
    'ours, a solve for each sample': (ours(spectral.SolvedForEach), OURS),
    'resolvent': (spectral.Resolvent, [{'k': 64, 'lr': 0.02}, {'k': 128, 'lr': 0.02}]),
    'Galerkin': (spectral.Galerkin, [{'k': 64, 'lr': 0.02}, {'k': 128, 'lr': 0.02}]),
    'conjugate gradients, no modes': (
        spectral.ConjugateGradients,
        [{'k': 0, 'steps': 100}, {'k': 0, 'steps': 150, 'blocks': 1}],
    ),
    'conjugate gradients': (
        spectral.ConjugateGradients,
        [{'k': 128, 'steps': 12}, {'k': 256, 'steps': 8, 'blocks': 1}],
    ),
}


class Task:
    """The grid's samples, with or without the DC approximation as their start."""

    def __init__(self, run: Run, grid: Grid, with_dc: bool) -> None:
        self.run, self.grid, self.with_dc = run, grid, with_dc
        self.name = 'after DC' if with_dc else 'from scratch'
        self.seconds = 0.05 if run.quick else SECONDS_AFTER_DC if with_dc else SECONDS
        first, second = (2, 3) if run.quick else (260, 300)
        samples = grid.samples(first, with_dc)
        self.split = Split(samples[:first], samples[first:second], samples[second:])

    def row(self, name: str, measure: Callable[..., Row], *args: object) -> Row:
        return self.run.row(f'{self.name}/{name}', measure, self, *args)


def build(task: Task, label: str, options: Row, seed: int) -> tuple[Net, float]:
    """Returns a network and its learning rate. It solves for the intact grid anew."""
    torch.manual_seed(seed)
    random.seed(seed)
    spectral.intact_basis.cache_clear()
    basis_cache.clear()
    options = dict(options)
    lr = options.pop('lr', 0.01)
    net = Net(MODELS[label][0], task.grid, task.split.training, **options)
    with torch.no_grad():
        net(task.split.training[0])
    return net, lr


def network(task: Task, label: str, options: Row, seed: int, steps: int = 0) -> Row:
    """Trains for so many steps. Without ``steps``, it trains for the task's time."""
    start = time.process_time()
    net, lr = build(task, label, options, seed)
    row: Row = {'parameters': count_parameters(net)}
    conv = net.blocks[0].conv
    if isinstance(conv, spectral.SolvedForEach):
        # These solves alone would use up the time, so we report them beside it.
        row['solve_seconds'] = round(conv.solve_all(chain(*task.split[:2])), 1)
        start = time.process_time()
    progress = (
        (j / steps for j in range(steps)) if steps else until(start + task.seconds)
    )
    row['steps'] = train(net, task.split.training, lr, progress)
    return row | scores(net.eval(), task.split)


def costs(task: Task, chosen: dict[str, Row]) -> Row:
    """Returns each model's CPU seconds for its set-up, and for one step. The models
    take turns, so that a change in the machine's load affects them all alike."""
    nets, row = {}, {}
    for label, options in chosen.items():
        start = time.process_time()
        nets[label] = build(task, label, options, 0)[0]
        row[label] = {'setup': time.process_time() - start}
    rounds, steps = (1, 1) if task.run.quick else (7, 15)
    seconds = defaultdict(list)
    for _, (label, net) in product(range(rounds), nets.items()):
        start = time.process_time()
        train(net, task.split.training[:8], 0.01, [0] * steps)
        seconds[label].append((time.process_time() - start) / steps)
    for label, values in seconds.items():
        row[label]['step'] = statistics.median(values)
    return row


def no_training(task: Task) -> Row:
    return scores(lambda sample: sample.start, task.split)


def linear_map(task: Task) -> Row:
    """Ridge regression from all buses to all buses, solved in its dual form."""
    training = task.split.training
    y = torch.stack([(s.y - s.start).flatten() for s in training]).double()

    def fitted(columns: list[int], ridge: float) -> Row:
        x = torch.stack([s.x[:, columns].flatten() for s in training]).double()
        gram = x @ x.T
        gram += ridge * gram.diag().mean() * torch.eye(len(x))
        dual = torch.linalg.solve(gram, y)

        def predict(sample: Sample) -> Tensor:
            out = x @ sample.x[:, columns].flatten().double() @ dual
            return sample.start + out.view(-1, 2).float()

        return scores(predict, task.split) | {'columns': columns, 'ridge': ridge}

    # The map reads the real power, both powers, or the last column, which is the DC
    # approximation's angle if the task has that.
    choices = [[0], [0, 1]] + [[-1]] * task.with_dc
    rows = [fitted(c, ridge) for c in choices for ridge in (0.001, 0.01, 0.1, 1)]
    return min(rows, key=validation_loss)


def line(label: str, rows: list[Row], options: Row) -> list[str]:
    angles, voltages = zip(*(row['test'] for row in rows))
    steps = f'{statistics.mean(row.get("steps", 0) for row in rows):.0f}'
    return [label, spread(angles, 3), spread(voltages, 2), steps, setting(options)]


def main(run: Run) -> None:
    torch.set_num_threads(1)  # Equal time means equal time on one core.
    torch.set_flush_denormal(True)
    grid = Grid(run.file('power/pegase1354.npz'), 4 if run.quick else 400)
    task, after_dc = (Task(run, grid, with_dc) for with_dc in (False, True))

    chosen: dict[str, Row] = {}
    repeated = set()
    for label, (_, settings) in MODELS.items():
        trials = [
            task.row(f'{label}/{setting(options)}/trial', network, label, options, 0)
            for options in settings[: 1 if run.quick else None]
        ]
        if all(trials):
            best = min(trials, key=validation_loss)
            chosen[label] = settings[trials.index(best)]
            if best['validation'][0] < REPEAT_BELOW:
                repeated.add(label)
    # The costs are saved only for all models together, which --only may prevent.
    cost = task.row('costs', costs, chosen) if len(chosen) == len(MODELS) else {}

    def runs(part: Task, label: str, seconds: float, seeds: int) -> list[Row]:
        steps = max(round((seconds - cost[label]['setup']) / cost[label]['step']), 1)
        arguments = network, label, chosen[label]
        return [
            part.row(f'{label}/{steps} steps/seed {seed}', *arguments, seed, steps)
            for seed in range(1, seeds + 1)
        ]

    for part, first in (task, 'no change'), (after_dc, 'DC approximation'):
        results = {
            first: [part.row(first, no_training)],
            'linear map': [part.row('linear map', linear_map)],
        }
        for label in chosen if cost else []:
            seeds = SEEDS if part is task and label in repeated else 1
            results[label] = runs(part, label, part.seconds, seeds)
        solved = results.get('ours, a solve for each sample', [{}])[0]
        if part is task and solved:
            seconds = task.seconds + solved['solve_seconds']
            results['ours, view, as long as the solves'] = runs(
                task, 'ours, view', seconds, 1
            )
        print_table(
            [part.name, 'Angles', 'Voltages', 'Steps', 'Setting'],
            [
                line(label, rows, chosen.get(label, {}))
                for label, rows in results.items()
                if all(rows)
            ],
        )


if __name__ == '__main__':
    main(Run('power', __doc__))
