"""The sets of fields, with the inputs that every model gets."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import skfem
import torch
import torch.nn.functional as F
from skfem.helpers import dot, grad
from torch import Tensor
from torch_geometric.data import Data

from benchmarks.harness import Run
from torch_geometric_spectral import AddMeshEigenbasis

from . import plates

SHAPES = 'plates', 'stress', 'plume'


class Fields(NamedTuple):
    """Fields on one mesh, as tensors [fields, N, F], or each on its own, as lists."""

    mesh: Data | list[Data]  # With the mask 'fixed', where every output is zero.
    x: Tensor | list[Tensor]
    y: Tensor | list[Tensor]
    numbers: Tensor | None = None  # The few parameters that decide a field, if known.

    def take(self, ids: Tensor) -> 'Fields':
        def pick(part: Data | Tensor | list | None) -> Data | Tensor | list | None:
            if isinstance(part, list):
                return [part[i] for i in ids]
            return part[ids] if isinstance(part, Tensor) else part

        return Fields(*map(pick, self))


class Task(NamedTuple):
    name: str
    train: Fields
    val: Fields
    tests: dict[str, Fields]
    # If set, 'y' times this is on the published scale, and the score is its RMSE.
    unit: Tensor | None = None
    # If set, 'y' times this is the change of the first inputs over one step of time.
    step: Tensor | None = None
    # With 'step', the first inputs times this are the physical state.
    state: Tensor | None = None


def _split(name: str, fields: Fields, train: Tensor) -> Task:
    """Every tenth training field validates."""
    ids = train.nonzero().flatten()
    validates = torch.arange(len(ids)) % 10 == 4
    tests = {'test': fields.take((~train).nonzero().flatten())}
    return Task(name, fields.take(ids[~validates]), fields.take(ids[validates]), tests)


def _standard(values: Tensor) -> Tensor:
    return (values - values.mean(0)) / values.std(0)


def _place(pos: Tensor) -> Tensor:
    """The positions, and three sines and cosines of each coordinate."""
    low, high = pos.aminmax(dim=0)
    pos = (pos - low) / (high - low)
    angles = torch.cat([math.pi * j * pos for j in (1, 2, 3)], dim=1)
    return torch.cat([(pos - 0.5) * 12**0.5, angles.sin(), angles.cos()], dim=1)


def _inputs(pos: Tensor, *fields: Tensor) -> Tensor:
    """Stacks fields that broadcast to [fields, N], and appends the place."""
    x = torch.stack(torch.broadcast_tensors(*fields), dim=-1)
    return torch.cat([x, _place(pos).expand(len(x), -1, -1)], dim=-1)


def _load(run: Run, name: str) -> dict[str, Tensor]:
    arrays = {key: torch.from_numpy(a) for key, a in np.load(run.file(name)).items()}
    return {key: t.float() if t.is_floating_point() else t for key, t in arrays.items()}


def _mesh(cells: skfem.MeshTri) -> Data:
    pos, face = torch.tensor(cells.p.T).float(), torch.tensor(cells.t).long()
    return Data(pos=pos.contiguous(), face=face, fixed=pos[:, 0] == 0)


@functools.cache
def _solved_plates(count: int) -> list[dict[str, tuple]]:
    """For each plate and each of ``SHAPES``: the mesh, inputs, target and numbers."""
    rng, samples = np.random.default_rng(0), []
    for _ in range(count):
        holes = plates.random_holes(rng)
        sources = plates.random_sources(rng, holes)
        cells = plates.triangulate(holes, 0.05)
        plate, mesh = plates.Plate(cells), _mesh(cells)
        source = plates.gaussians(plate.basis.doflocs.T, sources)
        displacement, stress = plate.pull()

        distance = plates.hole_distance(cells.p.T, holes)
        masks = distance < 1e-9, cells.p[0] == 0, cells.p[0] == 1
        x = np.c_[_place(mesh.pos), 8 * distance - 1, np.transpose(masks)]
        numbers = np.r_[holes.ravel(), np.zeros(9 - holes.size)]
        free = mesh.clone().update({'fixed': torch.zeros_like(mesh.fixed)})
        with_source = np.c_[x, 4 * source[plate.vertices]]
        plume = plate.carry(source), np.r_[numbers, sources.ravel()]
        samples.append(
            {
                'plates': (mesh, x, displacement, numbers),
                'stress': (free, x, stress, numbers),
                'plume': (mesh, with_source, *plume),
            }
        )
    return samples


def shapes(name: str, run: Run) -> Task:
    """Every sample is a plate with its own holes and its own mesh."""
    sizes = [4, 2, 2] if run.quick else [300, 40, 60]
    meshes, *arrays = zip(*(sample[name] for sample in _solved_plates(sum(sizes))))
    x, y, numbers = ([torch.tensor(a).float() for a in part] for part in arrays)
    scale = 2 * torch.cat(y[: sizes[0]]).square().mean().sqrt()
    y, numbers = [field / scale for field in y], 4 * torch.stack(numbers) - 1
    fields = Fields(list(meshes), x, y, numbers)
    train, val, test = map(fields.take, torch.arange(sum(sizes)).split(sizes))
    return Task(name, train, val, {'test': test})


def airfoil(run: Run) -> Task:
    """Most vertices crowd around the airfoil, so the inputs stretch that region."""
    arrays = _load(run, 'fields/naca0012.npz')
    pos, marker, train = arrays['pos'], arrays['marker'], arrays['train']
    fixed = torch.zeros_like(marker, dtype=torch.bool)
    mesh = Data(pos=pos, face=arrays['face'].long().T, fixed=fixed)
    low, high = arrays['field_min'], arrays['field_max']
    y = 2 * (arrays['fields'] - low) / (high - low) - 1
    mean, unit = y[train].mean((0, 1)), 2 * y[train].std((0, 1)).mean()
    distance = torch.cdist(pos.double(), pos[marker == 0].double()).amin(1).float()
    numbers = _standard(arrays['params'])
    x = _inputs(
        (pos / 0.02).asinh(),
        *numbers.T[..., None],
        _standard((distance + 0.005).log()),
        _standard(((pos[:, 0] - 1) / 0.02).asinh()),
        *(marker == kind for kind in (0, 1)),
    )
    fields = Fields(mesh, x, (y - mean) / unit, numbers)
    return _split('airfoil', fields, train)._replace(unit=unit)


def advection(run: Run) -> Task:
    arrays = _load(run, 'fields/advection.npz')
    pos, fixed, u = arrays['pos'], arrays['dirichlet'], arrays['u']
    mesh = Data(pos=pos, face=arrays['face'].long().T, fixed=fixed)
    numbers = _standard(arrays['params'])
    y = u[..., None] / (2 * u[arrays['train']].std())
    fields = Fields(mesh, _inputs(pos, *numbers.T[..., None], fixed), y, numbers)
    return _split('advection', fields, arrays['train'])


def beam(run: Run) -> Task:
    """A field is one step of one load case, and a case's 20 steps are consecutive.
    The state is the displacement, the velocity and the stress."""
    arrays = _load(run, 'fields/viscoelastic_beam.npz')
    pos, clamped, train = arrays['pos'], arrays['clamped'], arrays['split'] == 0
    mesh = Data(
        pos=pos, tetra=arrays['tetra'].long().T, fixed=torch.zeros_like(clamped)
    )
    parts = [arrays[key] for key in ('displacement', 'velocity', 'stress_kilo')]

    def sizes(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part[train].std().expand(part.size(-1)) for part in parts])

    state = sizes(parts)
    step = 2 * sizes([part.diff(dim=1) for part in parts]) / state
    states, force = torch.cat(parts, dim=-1) / state, arrays['force']
    now = torch.cat([states[:, :-1], 5 * force / force.max()], dim=-1).flatten(0, 1)
    y = (states.diff(dim=1) / step).flatten(0, 1)
    fields = Fields(mesh, _inputs(pos, *now.unbind(-1), clamped), y)
    split = arrays['split'].repeat_interleave(force.size(1))
    train, val, test = (fields.take((split == i).nonzero()[:, 0]) for i in range(3))
    return Task('beam', train, val, {'test': test}, step=step, state=state)


def darcy(run: Run) -> Task:
    """The far boundary lies one cell beyond the data, so the grids grow by one."""
    arrays = _load(run, 'fields/darcy_small.npz')

    def fields(split: str, n: int) -> Fields:
        mesh = _mesh(skfem.MeshTri.init_tensor(*[np.linspace(0, 1, n + 1)] * 2))
        mesh.fixed = ((mesh.pos == 0) | (mesh.pos == 1)).any(1)
        a, u = (arrays[f'{v}_{split}_{n}'].float().view(-1, n, n) for v in 'xy')
        a, u = F.pad(a, (0, 1, 0, 1), 'replicate'), F.pad(u, (0, 1, 0, 1))
        x = _inputs(mesh.pos, 2 * a.flatten(1) - 1)
        return Fields(mesh, x, u.flatten(1)[..., None])

    known = fields('train', 16)
    task = _split('Darcy', known, torch.ones(len(known.x), dtype=torch.bool))
    tests = {'test': fields('test', 16), 'finer': fields('test', 32)}
    return task._replace(tests=tests)


def block(run: Run) -> Task:
    """A displacement is linear in its load, so each pair is scaled to a load of one
    size and sign. That leaves a relative error as it is."""
    arrays = _load(run, 'fields/elastic_block.npz')
    pos, train, load = arrays['pos'], arrays['train'], arrays['load']
    mesh = Data(pos=pos, face=arrays['face'].long().T, fixed=arrays['clamped'])
    size = (load.square().mean(1).sqrt() * load[:, pos.sum(1).argmax()].sign())[:, None]
    young, u = arrays['young'].log(), arrays['displacement'] / size[..., None]
    young = (young - young[train].mean()) / young[train].std()
    numbers = torch.cat(
        [arrays['params'][:, :8].log(), arrays['params'][:, 8:] / size], dim=1
    )
    numbers = (numbers - numbers[train].mean(0)) / numbers[train].std(0)
    x = _inputs(pos, young, 3 * load / size)
    fields = Fields(mesh, x, u / (2 * u[train].std()), numbers)
    return _split('block', fields, train)


def poisson(mesh: Data, conductivity: Tensor, source: Tensor) -> Tensor:
    """Solves -div(a grad u) = f for each row of a and f, with linear elements."""
    kind, ids = (
        (skfem.MeshTet, mesh.tetra) if 'tetra' in mesh else (skfem.MeshTri, mesh.face)
    )
    cells = kind(mesh.pos.T.double().numpy().copy(), ids.numpy().copy())
    basis = skfem.Basis(cells, cells.elem(), intorder=2)
    stiffness = skfem.BilinearForm(lambda u, v, w: w.a * dot(grad(u), grad(v)))
    mass = skfem.BilinearForm(lambda u, v, w: u * v).assemble(basis)
    fixed, solutions = mesh.fixed.numpy().nonzero()[0], []
    for a, f in zip(conductivity.double().numpy(), source.double().numpy()):
        matrix = stiffness.assemble(basis, a=basis.interpolate(a))
        solutions.append(skfem.solve(*skfem.condense(matrix, mass @ f, D=fixed)))
    return torch.tensor(np.array(solutions)).float()


def _heat(name: str, mesh: Data, count: int, lengths: tuple[float, float]) -> Task:
    """Random conductivities and sources that vary over these two lengths. The last
    sixth of the fields is the test."""
    pos, generator = mesh.pos, torch.Generator().manual_seed(0)

    def random_field(length: float) -> Tensor:
        """Of unit variance. Its waves in space owe nothing to the mesh's modes."""
        waves = torch.randn(count, pos.size(1), 32, generator=generator) / length
        phases = 2 * math.pi * torch.rand(count, 1, 32, generator=generator)
        return torch.cos(pos @ waves + phases).sum(-1) / 4

    log_a, f = random_field(lengths[0]) / 2, random_field(lengths[1])
    u, train = poisson(mesh, log_a.exp(), f), torch.arange(count) < count * 5 // 6
    # The mesh is uneven, and without modes no network would know each vertex's volume.
    volume = AddMeshEigenbasis(k=1)(mesh).eigenbasis['mass']
    x = _inputs(pos, 2 * log_a, f, f * volume / volume.mean())
    return _split(name, Fields(mesh, x, u[..., None] / (2 * u[train].std())), train)


def vessel(run: Run) -> Task:
    """Heat in a vessel with insulated walls, which is held at zero at its wide ends."""
    arrays = _load(run, 'meshes/eigen_references.npz')
    pos, tetra = arrays['vessel_pos'], arrays['vessel_tetra'].long().T
    mesh = Data(pos=pos, tetra=tetra, fixed=pos[:, 2] < pos[:, 2].min() + 0.004)
    return _heat('vessel', mesh, 12 if run.quick else 300, (0.02, 0.01))


def large(run: Run) -> Task:
    """Heat in one finely meshed plate, which is held at zero on its sides and rims."""
    holes = plates.random_holes(np.random.default_rng(0))
    cells = plates.triangulate(holes, 0.05 if run.quick else 0.0043)
    mesh = _mesh(cells)
    mesh.fixed[torch.from_numpy(cells.boundary_nodes()).long()] = True
    return _heat('large', mesh, 12 if run.quick else 48, (0.1, 0.05))


TASKS: dict[str, Callable[[Run], Task]] = {
    **{name: functools.partial(shapes, name) for name in SHAPES},
    'airfoil': airfoil,
    'advection': advection,
    'beam': beam,
    'Darcy': darcy,
    'block': block,
    'vessel': vessel,
    'large': large,
}


@functools.lru_cache(maxsize=3)
def load(name: str, run: Run) -> Task:
    """Builds a task once, and keeps it beside the results."""
    path = run.path.with_suffix('') / f'{name}.pt'
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        torch.save(TASKS[name](run), path.with_suffix('.tmp'))
        path.with_suffix('.tmp').replace(path)
    return torch.load(path, weights_only=False)
