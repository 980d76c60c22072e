"""The tutorial's recommender on Gowalla-20: the degree's power, and new users."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_geometric_spectral import (
    laplacian_eigenbasis,
    spectral_filter,
    spectral_kernel,
)

from ..harness import Row, Run, print_table
from . import ranking
from .ranking import Scorer, Task

TAU = 4.0
TIMES = (4, 8, 16)  # Of the heat kernel. Each power gets its best on validation pairs.
POWERS = (0, 0.25, 0.5)  # Of the item's degree.
NEW = 10  # One user in so many is left out of the solve.


class Modes:
    def __init__(self, task: Task, k: int) -> None:
        self.basis = laplacian_eigenbasis(
            task.edge_index(), None, task.num_nodes, k, regularization=TAU
        )
        self.items = torch.arange(task.num_users, task.num_nodes)
        self.degree = task.degree()[self.items]

    def of_nodes(self, time: float, power: float) -> Scorer:
        """Scores users who are nodes of the solved graph."""
        return lambda users: spectral_kernel(
            self.basis, lambda v: (-time * v).exp(), users[:, None], self.items
        ).mul_(self.degree**power)

    def of_items(self, pairs: Tensor, time: float, power: float) -> Scorer:
        """Scores any users, from their items in ``pairs``."""

        def score(users: Tensor) -> Tensor:
            place, item = ranking.pairs_of(pairs, users)
            x = torch.zeros(int(self.items[-1]) + 1, len(users))
            x[self.items[item], place] = (self.degree[item] + TAU).rsqrt()
            out = spectral_filter(x, self.basis, lambda v: (-time * v).exp())
            return (out[self.items].T * self.degree**power).contiguous()

        return score


def ndcg(task: Task, scorer: Scorer, users: Tensor) -> Tensor:
    """Returns each user's nDCG@10, so that two scorers can be compared user by user."""
    best = ranking.best_items(task, scorer, users, 10)
    place, item = ranking.pairs_of(task.wanted, users)
    hits = torch.zeros(best.shape).index_add_(
        0, place, (best[place] == item[:, None]).float()
    )
    discount = 1 / torch.arange(2, 12).log2()
    return hits @ discount / discount.cumsum(0)[place.bincount().clamp(max=10) - 1]


def compared(scores: dict[str, Tensor]) -> Row:
    """Returns each mean, and the standard error of its difference from the first."""
    first = next(iter(scores.values()))
    return {
        name: [
            round(float(v), 4) for v in (s.mean(), (s - first).std() / len(s) ** 0.5)
        ]
        for name, s in scores.items()
    }


def measure(task: Task, k: int, times: dict[str, float] | None) -> Row:
    """Without ``times``, it chooses the best time for each power, and returns them."""
    users, modes = task.wanted[0].unique(), Modes(task, k)
    scores, chosen = {}, {}
    for power, time in itertools.product(POWERS, TIMES):
        name = f'Degree to the power {power}'
        if times is None or times[name] == time:
            found = ndcg(task, modes.of_nodes(time, power), users)
            if name not in scores or found.mean() > scores[name].mean():
                scores[name], chosen[name] = found, time

    is_new = users % NEW == 0
    time, power = chosen[name], POWERS[-1]
    before = Modes(task._replace(known=task.known[:, task.known[0] % NEW > 0]), k)
    filtered = ndcg(task, before.of_items(task.known, time, power), users[is_new])
    new = {
        'New users, solved again': scores[name][is_new],
        'New users, filtered': filtered,
    }
    popularity = ndcg(task, lambda u: modes.degree.repeat(len(u), 1), users)
    return {
        'scores': compared(scores | {'Popularity': popularity}) | compared(new),
        'times': chosen,
        'users': [len(users), int(is_new.sum())],
    }


def main(argv: Sequence[str] | None = None) -> None:
    run = Run('recipe', __doc__, argv)
    task = ranking.load(run.file('links/gowalla_20.npz'), 'nDCG@10', run.quick)
    k = 16 if run.quick else 128
    validation = run.row('Validation', measure, task.validation(10_000), k, None)
    test = run.row('Test', measure, task, k, validation.get('times'))
    if validation and test:
        print_table(
            ['nDCG@10, and the error of a difference', 'Validation', 'Test'],
            (
                [name, v, test['scores'][name]]
                for name, v in validation['scores'].items()
            ),
        )


if __name__ == '__main__':
    main()
