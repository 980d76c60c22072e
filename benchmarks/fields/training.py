"""One recipe for all networks, which trains for a given number of CPU seconds."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.harness import Row, count_parameters
from torch_geometric_spectral import basis_cache

from .scores import Predict, scores
from .tasks import Fields, Task

_WARM_UP = 0.1  # The share of the time in which the rate rises.


class Step(NamedTuple):
    x: Tensor
    y: Tensor
    free: Tensor  # [N, 1]: zero on the fixed vertices, and one elsewhere.
    graph: Any  # What the model prepared.
    members: Tensor | None = None  # [shapes, N]: which vertices each shape owns.


def _loss(out: Tensor, step: Step, relative: bool) -> Tensor:
    """The mean relative L2 error of the fields, or the RMSE of all their values."""
    gap = (out * step.free - step.y).square()
    if not relative:
        return gap.mean().sqrt()
    gap, size = gap.sum(-1), step.y.square().sum(-1)
    if step.members is None:
        return (gap.sum(1) / size.sum(1)).sqrt().mean()
    return ((step.members @ gap) / (step.members @ size)).sqrt().mean()


def _steps_on_shapes(model: nn.Module, fields: Fields, batch: int) -> Iterator[Step]:
    """Batches are formed once, from meshes of similar sizes. So no model pays for
    collation in each step, and Transolver's padding is negligible."""
    sizes, steps = torch.tensor([len(x) for x in fields.x]), []
    for ids in sizes.argsort(stable=True).split(batch):
        meshes, x, y, _ = fields.take(ids)
        free = 1 - torch.cat([mesh.fixed for mesh in meshes])[:, None].float()
        members = torch.eye(len(ids)).repeat_interleave(sizes[ids], dim=1)
        graph = model.prepare(meshes)
        steps.append(Step(torch.cat(x), torch.cat(y), free, graph, members))
    while True:
        yield from (steps[i] for i in torch.randperm(len(steps)))


def _steps_on_one_mesh(
    model: nn.Module, fields: Fields, batch: int, vertices: int | None
) -> Iterator[Step]:
    """A model that needs no edges may train on so many random vertices in each step."""
    graph, free = model.prepare([fields.mesh]), 1 - fields.mesh.fixed[:, None].float()
    while True:
        for ids in torch.randperm(len(fields.x)).split(batch):
            if vertices is None or vertices >= len(free):
                yield Step(fields.x[ids], fields.y[ids], free, graph)
            else:
                some = torch.randperm(len(free))[:vertices]
                x, y = fields.x[ids[:, None], some], fields.y[ids[:, None], some]
                yield Step(x, y, free[some], graph)


def fit(
    model: nn.Module,
    task: Task,
    seconds: float,
    lr: float,
    batch: int,
    vertices: int | None = None,
) -> Row:
    """Trains until the process has spent ``seconds``, which include the preparation of
    the training meshes. The rate rises and then falls linearly with the time spent."""
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr, betas=(0.9, 0.99), fused=True)
    basis_cache.clear()  # Otherwise an earlier run would have paid for the bases.
    start = time.process_time()
    if isinstance(task.train.mesh, list):
        steps = _steps_on_shapes(model, task.train, batch)
    else:
        steps = _steps_on_one_mesh(model, task.train, batch, vertices)
    step, prepared, count, spent = next(steps), time.process_time(), 0, 0.0
    while spent < 1:
        rate = min(spent / _WARM_UP, (1 - spent) / (1 - _WARM_UP))
        optimizer.param_groups[0]['lr'] = lr * rate
        optimizer.zero_grad()
        _loss(model(step.x, step.graph), step, task.unit is None).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        step, count = next(steps), count + 1
        spent = (time.process_time() - prepared) / max(start + seconds - prepared, 1e-9)
    memory = _saved_megabytes(model, step.x, step.graph)
    return {'steps': count, 'prepare_s': round(prepared - start, 2), 'saved_mb': memory}


def _saved_megabytes(model: nn.Module, x: Tensor, graph: Any) -> float:
    """The size of the tensors that one pass keeps for its gradients."""
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x, graph)
    return round(sum(sizes.values()) / 1e6, 1)


def predictor(model: nn.Module) -> Predict:
    graphs = {}

    @torch.no_grad()
    def predict(x: Tensor, mesh: Any) -> Tensor:
        if id(mesh) not in graphs:
            graphs[id(mesh)] = model.prepare([mesh])
        return model(x, graphs[id(mesh)]) * ~mesh.fixed[:, None]

    return predict


def trial(
    task: Task,
    build: Callable[..., nn.Module],
    seconds: float,
    seed: int = 0,
    *,
    test: bool = False,
    lr: float,
    batch: int,
    vertices: int | None = None,
    **size: Any,
) -> Row:
    """Trains ``build(inputs, outputs, **size)``, and scores it on the validation
    fields. Only with ``test`` does it see the test fields."""
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    model = build(task.train.x[0].size(-1), task.train.y[0].size(-1), **size)
    row = fit(model, task, seconds, lr, batch, vertices)
    torch.set_flush_denormal(False)
    row |= scores(predictor(model.eval()), task, test)
    if not math.isfinite(row['val']):
        row['val'] = math.inf  # A run that diverged must lose every comparison.
    return row | {'parameters': count_parameters(model)}
