"""The page, the example and the benchmark of simulation files."""

import json
import shutil
from pathlib import Path

import meshio
import numpy as np
import pytest
import torch

from examples import surrogate
from tests import cells as C
from tests.pages import run
from torch_geometric_spectral import from_meshio

QUICK = '--epochs 1 --k 4 --width 4'.split()


def test_the_page():
    for name, kind in [('bracket', 'hexahedron'), ('beam', 'tetra10')]:
        grid = C.grid(kind, 3)
        nodes = grid.cells[0].data
        entities = [[0, 1]] + [[3, 1]] * (len(grid.points) - 1)
        ones = [np.ones(1, dtype=int), np.ones(len(nodes), dtype=int)]
        meshio.Mesh(
            grid.points,
            [('vertex', [[0]]), (kind, nodes)],
            {'load': grid.points, 'gmsh:dim_tags': entities},
            {'young': ones, 'gmsh:physical': ones, 'gmsh:geometrical': ones},
            {'clamped': [1, 0]} | ({'hole': [1, 3]} if name == 'beam' else {}),
        ).write(f'{name}.msh', 'gmsh')
    names = run('docs/files.md')
    result = meshio.read('result.vtu')
    assert np.array_equal(result.point_data['displacement'], names['displacement'].data)
    assert names['young'].shape == (names['data'].num_nodes,)
    assert names['batch'].hole.tolist() == [False] * 64 + [True] * 343


def write_boxes(folder, kinds, targets=True):
    """Boxes in millimetres, whose 'p' on the cells follows from 'x' on the points."""
    Path(folder).mkdir()
    for i, kind in enumerate(kinds):
        mesh = C.grid(kind, 2)
        mesh.points *= 100 + i
        x = np.full(len(mesh.points), i % 4.0)
        mesh.point_data = {'x': x, 'wall': (mesh.points[:, 0] == 0).astype(np.uint8)}
        if targets:
            mesh.cell_data['p'] = [1e5 + 1e3 * x[mesh.cells[0].data[:, :3]]]
        mesh.write(f'{folder}/{i}.{"vtu" if i % 2 else "vtk"}')


@pytest.mark.slow
def test_the_example_without_a_folder(capsys):
    pytest.importorskip('skfem')
    ours, trivial = surrogate.main(['--epochs', '3'])['temperature']
    out, err = capsys.readouterr()
    assert ours < trivial / 3 and f'{ours:.2%}' in out and err == ''
    fields = meshio.read(min(Path('runs/surrogate/predictions').iterdir())).point_data
    truth, guess, error = (
        fields[f'temperature_{part}'] for part in ('truth', 'prediction', 'error')
    )
    assert np.allclose(guess - truth, error) and error.std() < truth.std() / 2


@pytest.mark.slow
def test_a_saved_model_predicts_on_new_files():
    kinds = ['hexahedron', 'wedge', 'tetra', 'pyramid'] * 3
    write_boxes('old', kinds)
    options = 'old --inputs x --targets p --dirichlet wall --local --medium --k 4'
    ours, trivial = surrogate.main([*options.split(), '--epochs', '20'])['p']
    assert ours < trivial / 2
    first = min(Path('runs/surrogate/predictions').iterdir())
    before = meshio.read(first)
    shutil.move('runs/surrogate/model.pt', 'model.pt')
    shutil.rmtree('runs')
    shutil.rmtree('old')

    write_boxes('new', kinds, targets=False)
    assert surrogate.main('new --load model.pt --out later'.split()) == {}
    after = meshio.read(Path('later/predictions', first.name))
    assert after.cells[0].type == kinds[int(first.stem)]
    assert [*after.cell_data] == ['p_prediction']
    np.testing.assert_allclose(
        after.cell_data['p_prediction'], before.cell_data['p_prediction']
    )


def test_the_example_names_every_bad_file_before_it_trains():
    write_boxes('a', ['hexahedron', 'wedge', 'quad', 'tetra'])
    Path('a/empty.msh').write_text('')
    Path('a/cut.vtu').write_bytes(Path('a/1.vtu').read_bytes()[:500])
    Path('a/notes.txt').write_text('This is no mesh, and is passed over.')
    C.grid('tetra').write('a/bare.vtu')
    mesh = meshio.read('a/3.vtu')
    mesh.point_data['x'][0] = np.nan
    mesh.write('a/3.vtu')
    with pytest.raises(SystemExit) as stop:
        surrogate.main(['a', '--inputs', 'x', '--targets', 'p', *QUICK])
    lines = dict(line.split(': ', 1) for line in stop.value.code.splitlines()[1:])
    found = {Path(path).name: text for path, text in lines.items()}
    assert sorted(found) == ['2.vtk', '3.vtu', 'bare.vtu', 'cut.vtu', 'empty.msh']
    assert "no field ['x', 'p']" in found['bare.vtu'] and 'surface' in found['2.vtk']
    assert not Path('runs').exists()


@pytest.mark.filterwarnings('ignore:Cannot write to the cache')
def test_the_example_stops_before_a_useless_training(monkeypatch):
    def refusal(options):
        with pytest.raises(SystemExit) as stop:
            surrogate.main(['a', '--targets', 'x', *QUICK, *options.split()])
        return stop.value.code

    write_boxes('a', ['quad', 'triangle', 'quad'])
    monkeypatch.delattr(surrogate, 'train')
    assert "'x' has other values" in refusal('--dirichlet x')
    Path('taken').touch()
    assert 'another --out' in refusal('--out taken')
    points = np.random.default_rng(0).random((9, 3))
    vertices = {'vertex': np.arange(9)[:, None]}
    meshio.Mesh(points, vertices, {'x': points[:, 0]}).write('a/cloud.vtu')
    assert 'is a point cloud' in refusal('') and 'no cells' in refusal('--local')


def test_the_example_takes_groups_and_odd_names():
    Path('a').mkdir()
    for i in range(2):
        mesh = C.grid('quad8', 2 + i)
        mesh.point_data['<u & v>'] = mesh.points[:, 0]
        tags = [1 + np.arange(len(mesh.cells[0]))]
        mesh.cell_data = {'gmsh:physical': tags, 'gmsh:geometrical': tags}
        mesh.field_data['cold corner'] = [1, 2]
        mesh.write(f'a/{i}.msh', 'gmsh22')
    names = ['--targets', '<u & v>', '--dirichlet', 'cold corner']
    assert np.isfinite(surrogate.main(['a', *names, *QUICK])['<u & v>']).all()
    (path,) = Path('runs/surrogate/predictions').iterdir()
    result = meshio.read(path)
    assert np.array_equal(result.point_data['<u & v>_truth'], result.points[:, 0])


@pytest.mark.parametrize(
    'arguments, message',
    [
        ('a', '--targets'),
        ('a --load model.pt --epochs 3', 'no training option'),
        ('a --load model.pt', 'not a model that this script has saved'),
        ('a --targets p --device abacus', 'cannot be used'),
        ('a/predictions --targets p --out a', 'overwrite'),
    ],
)
def test_the_example_refuses_bad_options(arguments, message, capsys):
    torch.save({}, 'model.pt')
    with pytest.raises(SystemExit):
        surrogate.main(arguments.split())
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_the_benchmark(capsys):
    pytest.importorskip('skfem')
    from benchmarks.files.__main__ import grid, main

    assert C.sizes(from_meshio(grid('hexahedron20', 3))).sum() == pytest.approx(
        216, 0.05
    )
    main(['--quick', '--out', '.'])
    rows = json.loads(Path('files-quick.json').read_text())
    assert rows['hexahedron 10']['cells'] == 1000 and len(rows) == 5
    assert '| 1,000 `hexahedron` |' in capsys.readouterr().out
