"""The pages, the example and the benchmark on links and recommendation."""

import csv
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.nn import LightGCN

from benchmarks.links import filters, lightgcn, ranking, recipe
from examples import recommend
from tests.pages import run
from torch_geometric_spectral import spectral_kernel


def test_the_reference_page():
    names = run('docs/links.md')
    torch.testing.assert_close(names['table'][[0, 1], [33, 6]], names['pairs'])
    assert names['cosine'][0] < 0.5 < names['cosine'][1] <= 1
    assert names['scores'][1, 0] > names['scores'][1, 3] == 0
    assert names['data'].eigenmask.shape == (34, 8)


def test_the_tutorial():
    names = run('docs/tutorials/recommend.md')
    assert names['modes'] == pytest.approx(0.24, abs=0.01)
    assert names['popularity'] == pytest.approx(0.03, abs=0.01)
    table, top_ten = names['table'], names['top_ten']
    assert top_ten.keys() == {*table['user']}
    seen = {*zip(table['user'], table['item'])}
    assert not any((u, item) in seen for u in top_ten for item in top_ten[u])
    # Scored as if they were new, a user gets nearly the same ten.
    scores = names['score_new']([*table['item'][42:48], 'an unknown place'])
    assert len({*names['item_ids'][scores.topk(10).indices]} & {*top_ten['user-7']}) > 7
    assert Path('recommend.png').exists()


@pytest.mark.slow
def test_the_example():
    rows = [('user', 'item'), *recommend.check_ins(), ('Ann, "A"', 'nowhere')]
    with open('visits.csv', 'w', newline='') as file:
        csv.writer(file).writerows(rows)
    results, top_ten = recommend.main('visits.csv')
    popularity, modes, learned, solved, filtered = results.values()
    assert min(modes, learned) > 5 * popularity and learned != modes
    assert filtered > 0.7 * solved
    # A user who is linked to no other gets the most popular items.
    counts = Counter(item for _, item in rows)
    assert [counts[i] for i in top_ten['Ann, "A"']] == sorted(counts.values())[:-11:-1]


@pytest.fixture
def task():
    pairs = (torch.rand(30, 200) < 0.1).nonzero().T
    return ranking.Task(30, 200, pairs, pairs, 'Recall@20').validation(20)


def test_the_benchmark_ranks_all_unknown_items(task):
    scores, users = torch.randn(30, 200), task.wanted[0].unique()
    best = ranking.best_items(task, lambda chunk: scores[chunk], users, 2)
    recall = ranking.evaluate(task, lambda chunk: scores[chunk])['Recall@20']
    scores[tuple(task.known)] = -torch.inf
    assert best.equal(scores[users].topk(2).indices)
    user, item = task.wanted
    hits = (scores.topk(20).indices[user] == item[:, None]).any(1).float()
    expected = (user.bincount(hits) / user.bincount())[users].mean()
    assert recall == pytest.approx(float(expected), abs=1e-5)


def test_filtering_a_users_items_is_the_kernel_after_one_hop(task):
    modes, users = recipe.Modes(task, 8), task.wanted[0].unique()
    filtered = modes.of_items(task.known, 3, 0.5)
    hop = spectral_kernel(
        modes.basis, lambda v: (1 - v) * (-3 * v).exp(), users[:, None], modes.items
    )
    expected = hop * (task.degree()[users, None] + 4).sqrt() * modes.degree.sqrt()
    torch.testing.assert_close(filtered(users), expected, atol=1e-4, rtol=1e-3)
    best = ranking.best_items(task, filtered, users, 20)
    pygs = ranking.metrics_of(best, ranking.pairs_of(task.wanted, users))['nDCG@10']
    assert recipe.ndcg(task, filtered, users).mean() == pytest.approx(pygs, abs=1e-4)


def test_the_benchmarks_hops_are_chebyshev_polynomials(task):
    matrix = np.zeros((30, 200))
    matrix[tuple(task.known.numpy())] = 1
    matrix /= np.sqrt(np.outer(matrix.sum(1) + 2, matrix.sum(0) + 2))
    left, sigma, right = np.linalg.svd(matrix, full_matrices=False)
    gain = np.polynomial.chebyshev.chebval(
        2 * (sigma / sigma[0]) ** 2 - 1, [0, 1, 2, 3]
    )
    out = filters.Hops(task, 3, 2, 0.5).scores(torch.arange(30), torch.arange(1, 4))
    np.testing.assert_allclose(out, left * sigma * gain @ right, atol=1e-3)


def test_the_benchmarks_lightgcn_has_pygs_gradient(task, monkeypatch):
    trainer = lightgcn.Trainer(task, layers=2, rate=0.0, decay=0.1, steps=1)
    stock = LightGCN(task.num_nodes, 64, 2)
    stock.load_state_dict(trainer.model.state_dict())
    monkeypatch.setattr(torch, 'randint_like', lambda item, high: (item + 7) % high)
    trainer.epoch()
    user, item = task.known
    ends = user, item + 30, (item + 7) % 200 + 30
    ranks = [stock(task.edge_index(), torch.stack([user, end])) for end in ends[1:]]
    stock.recommendation_loss(*ranks, torch.cat(ends), lambda_reg=0.05).backward()
    torch.testing.assert_close(
        trainer.model.embedding.weight.grad,
        stock.embedding.weight.grad,
        atol=1e-8,
        rtol=1e-4,
    )
