"""Learns fields from a folder of simulation files, and writes its answers as VTU.

    python examples/surrogate.py FOLDER --inputs conductivity --targets temperature
    python examples/surrogate.py NEW_FOLDER --load runs/surrogate/model.pt

Each file has its own mesh. A name may be that of point data, of cell data or of a
group. Without a folder, scikit-fem first simulates some heated plates.
"""

import argparse
import contextlib
import html
import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import meshio
import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from tqdm import tqdm, trange

from torch_geometric_spectral import (
    AddMeshEigenbasis,
    SpectralUNet,
    cells_to_vertices,
    fixed_vertices,
    from_meshio,
    to_meshio,
    vertices_to_cells,
)

# A model is a dictionary of its options, its 'layout', its 'scales' and its 'weights'.
Model = dict[str, Any]
# Every model also gets these inputs. The network alone cannot tell a shape's size.
POSITION, FIXED, SIZE = '<position>', '<fixed>', '<size>'


class Case(NamedTuple):
    """One file, with the fields that the model needs as ``[rows, components]``."""

    path: Path
    data: Data
    fields: dict[str, Tensor]
    on_cells: set[str]  # The names of the fields whose rows are cells.

    def at_vertices(self, name: str) -> Tensor:
        field = self.fields[name]
        return cells_to_vertices(field, self.data) if name in self.on_cells else field

    def layout(self) -> dict[str, str]:
        """Describes what all files of one model must have in common."""
        other = 'a surface' if 'face' in self.data else 'a point cloud'
        layout = {'the mesh': 'a volume' if 'tetra' in self.data else other}
        for name, field in self.fields.items():
            where = 'cells' if name in self.on_cells else 'points'
            layout[name] = f'{field.size(1)} wide, on {where}'
        return layout


def simulate(folder: Path, count: int = 100) -> None:
    """Writes elliptic plates with a hole, each with its own shape and quads. They are
    heated evenly, conduct unevenly, and are held at zero along their edges."""
    import skfem
    from skfem.helpers import dot, grad
    from skfem.models import unit_load

    folder.mkdir(parents=True, exist_ok=True)
    conduction = skfem.BilinearForm(lambda u, v, w: w.a * dot(grad(u), grad(v)))
    rng = np.random.default_rng(0)
    for i in trange(count, desc='Simulating', disable=None):
        rings, spokes = rng.integers(9, 13), rng.integers(36, 48)
        angle = np.linspace(0, 2 * np.pi, spokes, endpoint=False)
        circle = np.column_stack([np.cos(angle), np.sin(angle)])
        hole = rng.uniform(0.15, 0.3) * circle + rng.uniform(-0.3, 0.3, 2)
        points = np.linspace(hole, rng.uniform(1, 1.4, 2) * circle, rings).reshape(
            -1, 2
        )
        ids = np.arange(len(points)).reshape(rings, spokes)
        turned = np.roll(ids, -1, axis=1)
        quads = np.stack([ids[:-1], ids[1:], turned[1:], turned[:-1]]).reshape(4, -1)

        waves = points @ rng.normal(0, 2, (2, 8)) + rng.uniform(0, 2 * np.pi, 8)
        a = np.exp(np.cos(waves).sum(axis=1) / 4)
        plate = skfem.MeshQuad(points.T.copy(), quads)
        space = skfem.Basis(plate, skfem.ElementQuad1())
        system = conduction.assemble(space, a=a), unit_load.assemble(space)
        u = skfem.solve(*skfem.condense(*system, D=plate.boundary_nodes()))
        fields = {'conductivity': a, 'temperature': u}
        mesh = meshio.Mesh(np.pad(points, [(0, 0), (0, 1)]), {'quad': quads.T}, fields)
        mesh.write(folder / f'plate_{i:03}.vtu')


def read_case(path: Path, model: Model) -> Case:
    """Reads a file. Only a trained model can do without the targets."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # It prints each wrong guess.
            mesh = meshio.read(path)
    except (Exception, SystemExit) as error:  # A damaged file can raise anything.
        raise ValueError(
            f'meshio cannot read it ({error!r}). If it is no mesh, move it elsewhere.'
        ) from error
    mesh.points = np.pad(mesh.points, [(0, 0), (0, 3 - mesh.points.shape[-1])])
    sources = mesh.point_data, mesh.cell_data, mesh.point_sets, mesh.cell_sets
    sources += (mesh.field_data,)
    available = [*dict.fromkeys(name for source in sources for name in source)]
    needed = [*model['inputs'], *(model['dirichlet'] or [])]
    needed += [n for n in model['targets'] if 'weights' not in model or n in available]
    if missing := [name for name in needed if name not in available]:
        raise ValueError(f'It has no field {missing}, but only {available}.')

    # Each field is copied to a harmless name, which 'from_meshio' will not change.
    on_cells = set()
    for i, name in enumerate(needed):
        source = next(source for source in sources if name in source)
        source[f'<{i}>'] = source[name]
        on_cells |= {name} if source is mesh.cell_data else set()
    with warnings.catch_warnings():
        warnings.filterwarnings('ignore', "'from_meshio' stores")
        whole = from_meshio(mesh)
    fields = {POSITION: whole.pos.double()}
    for i, name in enumerate(needed):
        field = getattr(whole, f'<{i}>', None)
        if not isinstance(field, Tensor) or not field.isfinite().all():
            raise ValueError(
                f'{name!r} lacks a finite number for some points or cells.'
            )
        fields[name] = field.double().reshape(len(field), -1)
    for name in model['dirichlet'] or []:
        if ((fields[name] != 0) & (fields[name] != 1)).any():
            raise ValueError(
                f'--dirichlet needs a group, or a field that is 1 where it is fixed '
                f'and 0 elsewhere, but {name!r} has other values.'
            )
    if 'file_cells' not in whole and (model['local'] or model['medium']):
        raise ValueError('It has no cells, which --local and --medium need.')
    keys = [key for key in ('pos', 'face', 'tetra', 'file_cells') if key in whole]
    return Case(path, type(whole)(**{k: whole[k] for k in keys}), fields, on_cells)


def add_basis(case: Case, model: Model, cache: Path) -> Case:
    """Solves for the modes, or takes them from the cache."""
    dirichlet = model['dirichlet'] is not None
    if model['dirichlet']:
        marks = torch.cat([case.at_vertices(name) for name in model['dirichlet']], 1)
        case.data.fixed, dirichlet = marks.any(dim=1), 'fixed'
    options = {key: model[key] for key in ('weld', 'periodic')}
    transform = AddMeshEigenbasis(model['k'], cache, dirichlet=dirichlet, **options)
    data = transform(case.data)
    fixed = fixed_vertices(data.eigenbasis)[:, None].double()
    size = data.eigenbasis['mass'].sum().double().log().expand_as(fixed)
    return case._replace(data=data, fields=case.fields | {FIXED: fixed, SIZE: size})


def read_folder(folder: Path, model: Model, cache: Path) -> list[Case]:
    """Returns all mesh files with their bases, or stops and names every bad one."""
    paths = sorted(
        path
        for path in folder.glob('[!.]*')
        if path.suffix.lower() in meshio.extension_to_filetypes and path.is_file()
    )
    if len(paths) < (least := 1 if 'weights' in model else 2):
        sys.exit(f'{folder} must be a folder with {least} or more mesh files.')
    cases, problems = [], []

    def stop_at_problems() -> None:
        if problems:
            sys.exit('\n'.join(['These files cannot be used:', *problems]))

    for path in tqdm(paths, 'Reading', disable=None):
        try:
            cases.append(read_case(path, model))
        except ValueError as error:
            problems.append(f'{path}: {error}')
        else:
            expected = model.setdefault('layout', cases[0].layout())
            problems += [
                f'{path}: {name} is {found}, but in the other files {expected[name]}.'
                for name, found in cases[-1].layout().items()
                if found != expected[name]
            ]
    stop_at_problems()
    for i, case in enumerate(tqdm(cases, 'Solving for the modes', disable=None)):
        try:
            cases[i] = add_basis(case, model, cache)
        except ValueError as error:
            problems.append(f'{case.path}: {error}')
    stop_at_problems()
    return cases


def input_names(model: Model) -> list[str]:
    return [*model['inputs'], POSITION, FIXED, SIZE]


def measure(cases: list[Case], name: str) -> tuple[Tensor, float]:
    """Returns a field's mean and spread. The components of a vector share one spread,
    which keeps its direction. A constant field gets its own size as its spread."""
    values = torch.cat([case.at_vertices(name) for case in cases])
    mean, size = values.mean(dim=0), float(values.abs().max())
    spread = float((values - mean).square().mean().sqrt())
    if name == SIZE:  # Sizes that differ by a few per cent must not be blown up.
        return mean, max(spread, 0.1)
    return mean, spread if spread > 1e-12 * size else size or 1.0


def scaled(case: Case, model: Model, names: list[str]) -> Tensor:
    scales = [model['scales'][name] for name in names]
    parts = [(case.at_vertices(n) - mean) / s for n, (mean, s) in zip(names, scales)]
    return torch.cat(parts, dim=1).float()


def make_network(model: Model) -> SpectralUNet:
    inputs, outputs = (
        sum(len(model['scales'][name][0]) for name in names)
        for names in (input_names(model), model['targets'])
    )
    options = {key: model[key] for key in ('directional', 'local', 'medium')}
    return SpectralUNet(
        inputs, model['width'], outputs, num_modes=model['k'], **options
    )


def train(cases: list[Case], model: Model, device: str) -> None:
    """Adds the scales and the trained weights to the model."""
    inputs, targets = input_names(model), model['targets']
    model['scales'] = {name: measure(cases, name) for name in inputs + targets}
    samples = [
        case.data.clone().update(
            {'x': scaled(case, model, inputs), 'y': scaled(case, model, targets)}
        )
        for case in cases
    ]
    loader = DataLoader(samples, model['batch_size'], shuffle=True)
    network = make_network(model).to(device)
    optimizer = torch.optim.AdamW(network.parameters())
    steps = model['epochs'] * len(loader)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, model['lr'], steps)
    with tqdm(desc='Training', total=steps, disable=None) as progress:
        for batch in (b.to(device) for _ in range(model['epochs']) for b in loader):
            optimizer.zero_grad()
            loss = (network(batch.x, batch) - batch.y).norm() / batch.y.numel() ** 0.5
            loss.backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            progress.set_postfix(loss=f'{loss.item():.3f}', refresh=False)
            progress.update()
    if not network(batch.x, batch).isfinite().all():
        sys.exit('The training diverged. Try a lower --lr.')
    model['weights'] = network.cpu().state_dict()


@torch.no_grad()
def predict(
    cases: list[Case], model: Model, folder: Path, device: str
) -> dict[str, list[float]]:
    """Writes a VTU file for each case. Returns each known target's relative error over
    all cases, and that of the trivial predictor, which is the training mean."""
    network = make_network(model)
    network.load_state_dict(model['weights'])
    network.to(device).eval()
    stems, squares = [case.path.stem for case in cases], {}
    for case in tqdm(cases, 'Predicting', disable=None):
        x = scaled(case, model, input_names(model)).to(device)
        out = network(x, case.data.clone().to(device)).cpu().double()
        fields: dict[str, dict[str, Tensor]] = {'point_data': {}, 'cell_data': {}}
        for name in model['targets']:
            mean, spread = model['scales'][name]
            guess, out = out[:, : len(mean)] * spread + mean, out[:, len(mean) :]
            where = 'cell_data' if 'cells' in model['layout'][name] else 'point_data'
            if where == 'cell_data':
                guess = vertices_to_cells(guess, case.data)
            results = {'prediction': guess}
            if (truth := case.fields.get(name)) is not None:
                results |= {'truth': truth, 'error': guess - truth}
                gaps = torch.stack([guess - truth, mean - truth, truth])
                squares[name] = squares.get(name, 0) + gaps.square().sum(dim=(1, 2))
            text = html.escape(name)  # meshio puts names into the XML as they are.
            fields[where] |= {f'{text}_{k}': v.squeeze(1) for k, v in results.items()}
        mesh = to_meshio(case.data, **fields)
        for block in mesh.cells:  # meshio cannot bring these from Gmsh to VTU.
            if corners := {'wedge18': 6, 'pyramid14': 5}.get(block.type):
                block.type, block.data = block.type[:-2], block.data[:, :corners]
        stem = case.path.stem if stems.count(case.path.stem) == 1 else case.path.name
        mesh.write(folder / f'{stem}.vtu')
    return {name: (s[:2] / s[2]).sqrt().tolist() for name, s in squares.items()}


def parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, Model]:
    """Returns the arguments, and the model that they describe or name."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add('folder', nargs='?', type=Path, help='mesh files in any format of meshio')
    add('--load', type=Path, help='a saved model, to predict with on all files')
    add('--out', type=Path, default='runs/surrogate', help='default: %(default)s')
    add('--device', default='cpu', help='such as cuda (default: %(default)s)')
    group, model = parser.add_argument_group('training'), {}

    def option(name: str, default: Any, text: str, **kwargs: Any) -> None:
        model[name.replace('-', '_')] = default
        text += '' if default in (None, []) else f' (default: {default})'
        group.add_argument(f'--{name}', default=argparse.SUPPRESS, help=text, **kwargs)

    def translation(text: str) -> list[float]:
        return [float(number) for number in text.split(',')]

    names = {'nargs': '*', 'metavar': 'NAME'}
    switch = {'action': argparse.BooleanOptionalAction}
    option('inputs', [], 'the fields to learn from, beside the positions', **names)
    option('targets', [], 'the fields to predict', **names)
    option('dirichlet', None, 'fixes these groups, or else the whole boundary', **names)
    option('periodic', None, 'translations, as in 1,0 0,1', nargs='+', type=translation)
    option('weld', None, 'whether to join points at the same position', **switch)
    option('directional', True, 'uses slopes along the axes', **switch)
    option('local', False, 'adds messages along the edges', **switch)
    option('medium', False, 'learns a coefficient field and solves with it', **switch)
    option('k', 32, 'the number of modes', type=int)
    option('width', 16, 'the number of hidden channels', type=int)
    option('epochs', 20, 'passes over the training files', type=int)
    option('batch-size', 4, 'files in each step', type=int)
    option('lr', 0.01, 'the highest learning rate', type=float)
    option('holdout', 0.2, 'the share of the files to test on', type=float)
    args = parser.parse_args(argv)
    given = {key: value for key, value in vars(args).items() if key in model}

    if args.folder and args.folder.resolve() == (args.out / 'predictions').resolve():
        parser.error('The predictions would overwrite the files. Choose another --out.')
    try:
        torch.empty(0, device=args.device)
    except (AssertionError, RuntimeError) as error:
        parser.error(f'--device {args.device} cannot be used: {error}')
    if args.load:
        if given or not args.folder or not args.load.is_file():
            parser.error('--load needs a saved model, a folder and no training option.')
        with contextlib.suppress(Exception):  # Another kind of file can raise anything.
            saved = torch.load(args.load, weights_only=True)
            if saved.keys() >= {*model, 'layout', 'scales', 'weights'}:
                return args, saved
        parser.error(f'{args.load} is not a model that this script has saved.')
    if not args.folder:
        model.update(inputs=['conductivity'], targets=['temperature'], dirichlet=[])
    model.update(given)
    if not model['targets'] or set(model['targets']) & set(model['inputs']):
        parser.error('Name the fields to predict with --targets, and not as --inputs.')
    sizes = [model[key] for key in ('k', 'width', 'epochs', 'batch_size', 'lr')]
    if min(sizes) <= 0 or not 0 < model['holdout'] < 1:
        parser.error('Numbers must be positive, and --holdout must be below 1.')
    return args, model


def main(argv: Sequence[str] | None = None) -> dict[str, list[float]]:
    args, model = parse(argv)
    torch.manual_seed(0)
    if not args.folder:
        args.folder = args.out / 'plates'
        simulate(args.folder)
    cases = read_folder(args.folder, model, args.out / 'cache')
    try:  # A model that cannot be saved should not be trained.
        (args.out / 'predictions').mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f'Cannot write to {args.out} ({error}). Choose another --out.')
    if not args.load:
        cases = [cases[i] for i in np.random.default_rng(0).permutation(len(cases))]
        held = np.clip(round(model['holdout'] * len(cases)), 1, len(cases) - 1)
        print(f'Training on {len(cases) - held} files, and holding out {held}')
        train(cases[held:], model, args.device)
        torch.save(model, args.out / 'model.pt')
        print(f'Saved the model as {args.out / "model.pt"}')
        cases = cases[:held]
    errors = predict(cases, model, args.out / 'predictions', args.device)
    print(f'Wrote {len(cases)} VTU files to {args.out / "predictions"}')
    for name, (ours, trivial) in errors.items():
        print(
            f'Relative error of {name}: {ours:.2%} (the training mean: {trivial:.2%})'
        )
    return errors


if __name__ == '__main__':
    main()
