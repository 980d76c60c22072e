"""Predictors that use no mesh: the trivial one, interpolation, and parameters alone."""

import torch
from scipy.interpolate import RBFInterpolator
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.utils import scatter

from benchmarks.harness import Row

from .peers import mlp
from .scores import beam_errors, field_errors, resample, scores, summary, trajectories
from .tasks import Fields, Task

_SQUARES = 20  # The mean field of varying shapes is kept on a grid with this side.


def trivial(task: Task) -> Row:
    """The mean training field. On the beam, the first state is held."""
    meshes, _, y, _ = task.train

    def square(mesh: Data) -> Tensor:
        i, j = (mesh.pos * _SQUARES).round().long().T
        return i * (_SQUARES + 1) + j

    if isinstance(meshes, list):
        mean = scatter(torch.cat(y), torch.cat([*map(square, meshes)]), reduce='mean')
        return scores(lambda x, mesh: mean[square(mesh)], task, True)
    mean = y.mean(0, keepdim=True) * (task.step is None)

    def predict(x: Tensor, mesh: Data) -> Tensor:
        out = mean if mesh is meshes else resample(mean, mesh.num_nodes)
        return out.expand(len(x), -1, -1)

    return scores(predict, task, True)


def _between_parameters(task: Task, known: list[Fields], how: tuple) -> Row:
    kernel, stretch = how[0], torch.tensor([how[1], 1])
    numbers = torch.cat([fields.numbers for fields in known]) * stretch
    y = torch.cat([fields.y for fields in known])
    # For a relative error, a field's shape and the logarithm of its size are fitted.
    size = y.norm(dim=(1, 2), keepdim=True) ** (task.unit is None)
    shape, log_size = (
        RBFInterpolator(numbers.numpy(), values.numpy(), kernel=kernel)
        for values in (y / size, size.log())
    )

    def errors(fields: Fields) -> Row:
        at = (fields.numbers * stretch).numpy()
        out = torch.from_numpy(shape(at)) * torch.from_numpy(log_size(at)).exp()
        return field_errors(out, task, fields)

    return summary(errors, {'val': task.val, **task.tests})


def _between_cases(task: Task, known: list[Fields], ridge: float) -> Row:
    cases = torch.cat([trajectories(task, fields) for fields in known]).double()
    first = cases[:, 0].flatten(1)
    gram = first @ first.T
    gram += ridge * gram.diag().mean() * torch.eye(len(gram))

    def errors(fields: Fields) -> Row:
        wanted = trajectories(task, fields)[:, 0].flatten(1).double()
        weights = torch.linalg.solve(gram, first @ wanted.T).T
        return beam_errors(torch.tensordot(weights, cases[:, 1:], 1), task, fields)

    return summary(errors, {'val': task.val, **task.tests})


def interpolation(task: Task) -> Row:
    """Radial basis functions of the two parameters. On the beam, the combination of
    known cases that fits the first state best. Validation fields choose the setting,
    and then join the known ones."""
    if task.step is None:
        kernels = 'linear', 'thin_plate_spline', 'cubic'
        fit = _between_parameters
        settings = [(kernel, stretch) for kernel in kernels for stretch in (0.3, 1, 3)]
    else:
        fit, settings = _between_cases, [1e-10, 1e-8, 1e-6, 1e-4, 1e-2]
    errors = {how: fit(task, [task.train], how)['val'] for how in settings}
    best = min(errors, key=errors.get)
    row = fit(task, [task.train, task.val], best)
    tests = {key: error for key, error in row.items() if key.startswith('test')}
    return tests | {'val': errors[best], 'setting': best}


def with_parameters(task: Task) -> Task:
    """Makes the parameters inputs: more of them at each vertex of a varying shape, and
    the only ones on one mesh."""

    def convert(fields: Fields) -> Fields:
        if isinstance(fields.mesh, Data):
            return fields._replace(x=fields.numbers[:, None])
        pairs = zip(fields.x, fields.numbers)
        return fields._replace(
            x=[torch.cat([x, row.expand(len(x), -1)], dim=1) for x, row in pairs]
        )

    tests = {key: convert(fields) for key, fields in task.tests.items()}
    return task._replace(train=convert(task.train), val=convert(task.val), tests=tests)


class LearnedFields(nn.Module):
    """From the parameters [B, 1, P] to a combination of learned fields on one mesh."""

    def __init__(
        self, inputs: int, outputs: int, width: int, layers: int, nodes: int
    ) -> None:
        super().__init__()
        self.weights = mlp(inputs, *[2 * width] * layers, width // 2)
        self.fields = nn.Linear(width // 2, nodes * outputs)
        self.shape = nodes, outputs

    def prepare(self, meshes: list[Data]) -> None:
        return None

    def forward(self, x: Tensor, graph: None) -> Tensor:
        return self.fields(self.weights(x)).view(-1, *self.shape)
