"""Recommends items from the modes of the user-item graph, with a learned response.

It makes up its own check-ins. For yours, pass a CSV file with a header, whose first two
columns hold any ids of a user and an item:  python examples/recommend.py visits.csv
"""

import csv
import sys
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch_geometric.metrics import LinkPredNDCG
from torch_geometric.utils import to_undirected

from torch_geometric_spectral import (
    laplacian_eigenbasis,
    spectral_filter,
    spectral_kernel,
)

Scorer = Callable[[Tensor], Tensor]  # From some users to the scores of all items.
TAU = 4.0  # The regularization, which is added to every degree.


def check_ins(num_users: int = 1500, num_items: int = 2000) -> list[list[str]]:
    """Each user visits six places, and prefers the near and the famous."""
    distance = torch.cdist(torch.rand(num_users, 2), torch.rand(num_items, 2))
    visits = (torch.randn(num_items) - 25 * distance).exp().multinomial(6).tolist()
    return [[f'user-{u}', f'place-{i}'] for u, own in enumerate(visits) for i in own]


def read_table(path: str) -> list[list[str]]:
    with open(path, newline='', encoding='utf-8') as file:
        return [row[:2] for row in csv.reader(file) if row][1:]


class Recommender(torch.nn.Module):
    """A heat kernel, times a power of the item's degree. It has two parameters."""

    def __init__(self, known: Tensor, num_users: int, num_items: int) -> None:
        super().__init__()
        offset = torch.tensor([[0], [num_users]])  # The items follow the users.
        self.basis = laplacian_eigenbasis(
            to_undirected(known + offset),
            num_nodes=num_users + num_items,
            regularization=TAU,
        )
        self.items = num_users + torch.arange(num_items)
        self.degree = known[1].bincount(minlength=num_items) + 1.0
        self.log_time = torch.nn.Parameter(torch.tensor(2.0))
        self.popularity = torch.nn.Parameter(torch.tensor(0.5))

    def response(self, values: Tensor) -> Tensor:
        return (-self.log_time.exp() * values).exp()

    def weigh(self, scores: Tensor) -> Tensor:
        """Items outside the user's component score 0. The tiny term ranks them by their
        degrees, so that a user who is linked to no others gets the popular items."""
        return scores * self.degree**self.popularity + 1e-12 * self.degree

    def forward(self, users: Tensor) -> Tensor:
        return self.weigh(
            spectral_kernel(self.basis, self.response, users[:, None], self.items)
        )

    def new_users(self, visited: Tensor) -> Tensor:
        """Scores users whom the basis has not seen, from a mask ``[users, items]``."""
        x = torch.zeros(int(self.items[-1]) + 1, len(visited))
        x[self.items] = (visited / (self.degree - 1 + TAU).sqrt()).T
        return self.weigh(spectral_filter(x, self.basis, self.response)[self.items].T)


def learn(model: Recommender, held_out: Tensor, steps: int) -> None:
    """Makes the held-out items likely. The basis must not have seen them."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(steps):
        users, items = held_out[:, torch.randint(held_out.size(1), [256])]
        scores = model(users)
        scores = scores / (scores.square().mean(1, keepdim=True) + 1e-30).sqrt()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(1.5 * scores.asinh(), items).backward()
        optimizer.step()


def visited(known: Tensor, users: Tensor, num_items: int) -> Tensor:
    """Returns the mask ``[users, items]`` of the known pairs of ascending users."""
    user, item = known[:, torch.isin(known[0], users)]
    mask = torch.zeros(len(users), num_items, dtype=torch.bool)
    mask[torch.searchsorted(users, user), item] = True
    return mask


@torch.no_grad()
def best_ten(score: Scorer, known: Tensor, users: Tensor) -> Tensor:
    best = []
    for chunk in users.split(1024):
        scores = score(chunk)
        scores[visited(known, chunk, scores.size(1))] = -torch.inf
        best.append(scores.topk(10).indices)
    return torch.cat(best)


def main(
    path: str | None = None, steps: int = 40
) -> tuple[dict[str, float], dict[str, list[str]]]:
    """Returns the nDCG@10 of several scorers on test pairs, and each user's top ten."""
    torch.manual_seed(0)
    columns = zip(*(read_table(path) if path else check_ins()))
    (user_ids, user), (item_ids, item) = (
        np.unique(column, return_inverse=True) for column in columns
    )
    # A repeated pair could land on both sides of the split.
    pairs = torch.from_numpy(np.stack([user, item])).unique(dim=1)
    sizes, everyone = (len(user_ids), len(item_ids)), torch.arange(len(user_ids))
    draw = torch.rand(pairs.size(1))
    known, test = pairs[:, draw < 0.8], pairs[:, draw >= 0.8]

    def ndcg(score: Scorer, users: Tensor = everyone) -> float:
        user, item = test[:, torch.isin(test[0], users)]
        metric = LinkPredNDCG(10)
        wanted = torch.searchsorted(users, user), item
        metric.update(best_ten(score, known, users), wanted)
        return float(metric.compute())

    student = Recommender(pairs[:, draw < 0.7], *sizes)
    learn(student, pairs[:, (draw >= 0.7) & (draw < 0.8)], steps)

    def learned(pairs: Tensor) -> Recommender:
        model = Recommender(pairs, *sizes)
        model.load_state_dict(student.state_dict())
        return model

    model = Recommender(known, *sizes)
    results = {'Popularity': ndcg(lambda u: model.degree.repeat(len(u), 1))}
    results['Modes'] = ndcg(model)
    model.load_state_dict(student.state_dict())
    results['Modes, learned response'] = ndcg(model)

    # One user in ten arrives after the solve.
    new, before = everyone[::10].contiguous(), learned(known[:, known[0] % 10 > 0])
    results['New users, solved again'] = ndcg(model, new)
    results['New users, without a solve'] = ndcg(
        lambda users: before.new_users(visited(known, users, len(item_ids))), new
    )

    best = best_ten(learned(pairs), pairs, everyone)
    return results, dict(zip(user_ids.tolist(), item_ids[best].tolist()))


if __name__ == '__main__':
    results, top_ten = main(*sys.argv[1:2])
    for name, score in results.items():
        print(f'{name:<28} nDCG@10 {score:.3f}')
    for user in list(top_ten)[:3]:
        print(f'{user}:', ', '.join(top_ten[user]))
