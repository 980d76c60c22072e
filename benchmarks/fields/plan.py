"""Which runs are made: the budgets, the search for settings, and the variants."""

import math
import time
from functools import partial

import torch

from benchmarks.harness import Row, Run, setting

from .models import MODELS, OURS
from .references import LearnedFields, interpolation, trivial, with_parameters
from .scores import BEAM_STEPS
from .tasks import SHAPES, Task, load
from .training import trial
from .weighted import WeightedCheb

SECONDS = 40  # On the varying shapes. Their trial runs get half as much.
SECONDS_ON_ONE_MESH = 15
TUNED_ON = 'plates'
PUBLISHED = 'airfoil', 'advection', 'beam'
ONE_MESH = 'Darcy', 'block', 'vessel'
PEERS = [name for name in MODELS if name != OURS]
OF_PARAMETERS = 'MLP on the parameters'
WEIGHTED = 'ChebConv with the coefficient'

# For each model, the first setting of its search, and the changes that are then tried.
STARTS: dict[str, Row] = {
    OURS: dict(width=16, layers=3, k=32, directional=True, local=True, lr=0.02),
    'Transolver': dict(width=32, layers=3, heads=2, slices=16),
    'MeshGraphNets': dict(width=16, layers=8, norm=False),
    'ChebConv': dict(width=16, layers=3, hops=12),
    'GCNConv': dict(width=16, layers=10),
    'MLP': dict(width=32, layers=3),
}
CHANGES: dict[str, list[Row]] = {
    OURS: [dict(layers=2), dict(width=24), dict(k=64)],
    'Transolver': [dict(batch=2), dict(layers=2), dict(heads=4)],
    'MeshGraphNets': [dict(batch=2), dict(norm=True), dict(layers=4)],
    'ChebConv': [dict(batch=2), dict(width=24), dict(hops=20)],
    'GCNConv': [dict(batch=2), dict(width=32), dict(layers=16)],
    'MLP': [dict(batch=2), dict(width=16), dict(layers=2)],
}
# The change that makes the second trial, on the stress and on each fixed mesh.
SECOND_ON_STRESS: dict[str, Row] = {
    OURS: dict(layers=4, lr=0.014),
    'Transolver': dict(layers=4, heads=2, batch=2, lr=0.004),
    'MeshGraphNets': dict(layers=5, batch=1, lr=0.004),
    'ChebConv': dict(layers=5, hops=10),
    'GCNConv': dict(width=24, lr=0.008),
    'MLP': dict(lr=0.008),
}
SECOND_ON_ONE_MESH: dict[str, Row] = {
    OURS: dict(local=False),
    'Transolver': dict(layers=3, lr=0.004),
    'MeshGraphNets': dict(layers=4, lr=0.004),
    'ChebConv': dict(hops=10, lr=0.004),
    'GCNConv': dict(layers=5, lr=0.008),
    'MLP': dict(width=48, layers=3, lr=0.008),
    WEIGHTED: dict(lr=0.016),
    OF_PARAMETERS: dict(width=48, layers=3, lr=0.004),
}
# On one mesh, these replace the batch size that was tuned on the shapes.
BATCHES = dict(airfoil=1, advection=1, beam=2, Darcy=8, block=2, vessel=2)
# A coefficient decides these two tasks, so our network starts with the medium there.
_MEDIUM = dict(medium=True, dirichlet=True, directional=False, local=False, lr=0.01)
OURS_ON: dict[str, Row] = {
    'Darcy': _MEDIUM | dict(layers=2, k=64),
    'vessel': _MEDIUM | dict(layers=1, batch=1),
}

# On those two tasks, a further peer is told the coefficient, and starts from here.
WEIGHTED_ON: dict[str, Row] = {
    'Darcy': dict(width=16, layers=2, hops=20, channels=8, gain=1, batch=4, lr=0.008),
    'vessel': dict(
        width=16, layers=2, hops=64, channels=4, gain=0.5, batch=1, lr=0.008
    ),
}

# Each variant changes the tuned setting of our network on these tasks, at equal time.
VARIANTS: dict[str, tuple[Row, tuple[str, ...]]] = {
    'without the modes': (dict(k=1, dirichlet=False, medium=False), SHAPES),
    'directional=False': (dict(directional=False), ('stress', 'plume')),
    'local=False': (dict(local=False), ('stress', 'plume')),
    'medium=True': (dict(medium=True), ('plume',)),
    'medium=False': (dict(medium=False), ('Darcy', 'vessel')),
}

# These tasks also get ten times the budget: for ours, and with 2 for the best peer too.
LONGER = dict(plume=2, beam=1, vessel=1)
LARGE_SECONDS = 60
LARGE = (0, 2), (0, 5), (2, 5)  # The depths and the numbers of blocks.


class Plan:
    """Every method gives saved rows, and first makes the runs that are missing."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def task(self, name: str) -> Task:
        task = load(name, self.run)
        if not self.run.quick or name in SHAPES:
            return task
        few = torch.arange(BEAM_STEPS if name == 'beam' else 1)
        tests = {key: fields.take(few) for key, fields in task.tests.items()}
        return task._replace(val=task.val.take(few), tests=tests)

    def row(
        self, task: str, name: str, options: Row, seconds: float, seed: int = 0
    ) -> Row:
        def measure() -> Row:
            fields, build, start = self.task(task), MODELS.get(name), time.time()
            if name == WEIGHTED:
                build = WeightedCheb
            elif name == OF_PARAMETERS:
                fields = with_parameters(fields)
                build = MODELS['MLP']
                if task not in SHAPES:
                    build = partial(LearnedFields, nodes=fields.train.y.size(1))
            budget = 0 if self.run.quick else seconds  # That makes one step.
            row = trial(fields, build, budget, seed, test=True, **options)
            return row | {'wall_s': round(time.time() - start)}

        options = dict(sorted(options.items()))
        key = f'{task}/{name}/{seconds} s/{setting(options)}/seed {seed}'
        return self.run.row(key, measure)

    def tuned(self, task: str, name: str) -> Row:
        """A greedy search, which keeps each change that lowers the validation error.
        The shapes share six trials. From their result, the stress and each task on one
        mesh have two."""

        def better(best: Row, **change: float) -> Row:
            def error(options: Row) -> float:
                return self.row(task, name, options, seconds).get('val', math.inf)

            return best if self.run.quick else min(best, best | change, key=error)

        if task in SHAPES and name == OF_PARAMETERS:
            return self.tuned(TUNED_ON, 'MLP') | SECOND_ON_STRESS['MLP']
        if task == 'stress':
            seconds = SECONDS
            return better(self.tuned(TUNED_ON, name), **SECOND_ON_STRESS[name])
        if task in SHAPES:
            task, seconds = TUNED_ON, SECONDS // 2
            start = dict(lr=0.008, batch=4) | STARTS[name]
            best = better(start, lr=2 * start['lr'])
            best = better(best, lr=start['lr'] * (0.5 if best == start else 4))
            for change in CHANGES[name]:
                best = better(best, **change)
            return best

        seconds = SECONDS_ON_ONE_MESH
        if name == WEIGHTED:
            return better(WEIGHTED_ON[task], **SECOND_ON_ONE_MESH[name])
        best = self.tuned(TUNED_ON, name) | dict(batch=BATCHES[task])
        if name == OURS:
            best |= OURS_ON.get(task, {})
        elif name == OF_PARAMETERS:
            best |= dict(batch=16)
        elif name == 'MLP' or name == 'Transolver' and task in ('airfoil', 'advection'):
            best |= dict(vertices=256, batch=8)
        return better(best, **SECOND_ON_ONE_MESH[name])

    def final(
        self, task: str, name: str, seed: int = 0, times: float = 1, **change: float
    ) -> Row:
        """A run with the tuned setting, for so many times the task's budget."""
        seconds = times * (SECONDS if task in SHAPES else SECONDS_ON_ONE_MESH)
        options = self.tuned(task, name) | change
        return self.row(task, name, options, round(seconds), seed)

    def best_peers(self, task: str) -> list[str]:
        return sorted(PEERS, key=lambda n: self.final(task, n).get('val', math.inf))

    def seeds(self, task: str, name: str) -> list[Row]:
        """Ours and the best peers are repeated, with seeds that had no part in the
        search. The other models show their first run."""
        first, second = self.best_peers(task)[:2]
        counts = (
            {OURS: 3, first: 3, second: 2}
            if task in SHAPES
            else {OURS: 2, first: 2, WEIGHTED: 2}
        )
        if self.run.quick or name not in counts:
            return [self.final(task, name)]
        return [self.final(task, name, 1 + i) for i in range(counts[name])]

    def longer(self, task: str) -> dict[str, Row]:
        names = [OURS, self.best_peers(task)[0]][: LONGER[task]]
        return {name: self.final(task, name, times=10) for name in names}

    def variant(self, task: str, variant: str) -> Row:
        change, tasks = VARIANTS[variant]
        return self.final(task, OURS, **change) if task in tasks else {}

    def large(self, depth: int, layers: int) -> Row:
        options = self.tuned(TUNED_ON, OURS) | dict(batch=1, lr=0.01)
        options |= dict(depth=depth, layers=layers)
        return self.row('large', OURS, options, LARGE_SECONDS)

    def reference(self, task: str, name: str) -> Row:
        measure = {'trivial': trivial, 'interpolation': interpolation}[name]
        return self.run.row(f'{task}/{name}', lambda: measure(self.task(task)))
