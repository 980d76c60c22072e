"""What release 0.4 newly stored opens in this one, with its outputs and gradients."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_geometric_spectral as package
from tests import graphs as G
from tests.fixtures import release_0_4 as release
from tests.stored.entries import only_hits

FOLDER = Path(__file__).parents[1] / 'fixtures' / 'format_3_fields'

pytestmark = pytest.mark.filterwarnings('error::UserWarning:torch_geometric')


def load(name):
    return torch.load(FOLDER / name, weights_only=False)


def from_checkpoint():
    nets = release.networks()
    nets.load_state_dict(torch.load(FOLDER / 'checkpoint.pt', weights_only=True))
    return nets


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=5e-4)


def assert_all_results(datasets):
    found = {
        'fields': release.field_results(from_checkpoint(), datasets),
        'functions': release.function_results(datasets),
    }
    assert_close(found, load('recorded.pt'))


@pytest.fixture
def datasets(tmp_path):
    folder, steps = shutil.copytree(FOLDER, tmp_path / 'copy'), release.transforms()
    return {name: G.Stored(folder / name, None, steps[name]) for name in steps}


@pytest.mark.parametrize('source', [from_checkpoint, lambda: load('pickled.pt')[0]])
def test_networks_also_after_they_are_saved_again(source):
    old, new = source(), release.networks()
    new.load_state_dict(old.state_dict())
    for nets in (old, new, pickle.loads(pickle.dumps(old))):
        assert_close(release.field_results(nets), load('recorded.pt')['fields'])


def test_a_script_carries_fixed_values_inside():
    nets = {'plates surface': torch.jit.load(FOLDER / 'script.pt')}
    expected = load('recorded.pt')['fields']['plates surface']
    assert_close(release.field_results(nets)['plates surface'], expected)


def test_an_exported_field_network():
    x = release.signal(release.raw()['plates'][0])
    found = torch.export.load(FOLDER / 'exported.pt2').module()(x)
    assert_close(found, load('recorded.pt')['fields']['plates unet'][0][: len(x)])


def test_processed_data_sets(datasets):
    assert_all_results(datasets)

    # Old and new items share a batch.
    fresh = release.processed()
    assert_all_results({name: [datasets[name][0], *fresh[name][1:]] for name in fresh})


@pytest.mark.parametrize('name', ['plates', 'solids'])
def test_a_processed_data_set_gives_its_files_back(datasets, name):
    for data, file in zip(datasets[name], release.files()[name], strict=True):
        mesh = package.to_meshio(data, load=data.load, young=data.young)
        assert np.array_equal(mesh.points, file.points)
        assert np.array_equal(mesh.point_data['load'], file.point_data['load'])
        for i, (found, block) in enumerate(zip(mesh.cells, file.cells, strict=True)):
            assert found.type == block.type and np.array_equal(found.data, block.data)
            if block.type != 'line':  # Only the main cells keep their data.
                young = mesh.cell_data['young'][i], file.cell_data['young'][i]
                assert np.array_equal(*young)


def test_the_groups_of_the_files(datasets):
    for data in datasets['plates']:
        x = data.pos[:, 0].round()
        assert data.inlet.equal(x == 0) and data.outlet.equal(x == x.max())
        assert data.steel.all()
        assert package.fixed_vertices(data.eigenbasis).equal(data.inlet | data.outlet)
    for data, file in zip(datasets['solids'], release.files()['solids']):
        assert isinstance(data, package.VolumeData)
        assert data.clamped.equal(data.pos[:, 0].round() == 0)
        assert data.core.nonzero()[:, 0].tolist() == sorted(file.cells[0].data[0])


def test_a_stored_basis_still_notices_a_changed_mask(datasets):
    data = datasets['plates'][0].clone()
    package.check_mesh_eigenbasis(data)
    data.outlet[:] = False
    with pytest.raises(ValueError, match='stale'):
        package.check_mesh_eigenbasis(data)


@pytest.mark.parametrize('name, period', [('tubes', 0), ('tiles', 8)])
def test_joined_vertices_share_their_modes(datasets, name, period):
    for data in datasets[name]:
        place = data.pos.remainder(period) if period else data.pos
        first, copy = ((place[:, None] - place).norm(dim=2) < 1e-5).triu(1).nonzero().T
        vectors = data.eigenbasis['vectors']
        assert len(copy) >= 4 and vectors[first].equal(vectors[copy])


def test_cache_entries(tmp_path):
    folder = shutil.copytree(FOLDER / 'cache', tmp_path / 'cache')
    with only_hits(folder):
        assert_all_results(release.processed(folder))


def test_pickled_transforms():
    steps = load('pickled.pt')[1]
    assert repr(steps) == repr(release.transforms())
    raw = release.raw()
    assert_all_results({name: [*map(steps[name], raw[name])] for name in raw})


def test_every_name_that_a_pickle_may_hold():
    assert load('names.pt').items() <= release.public_names().items()
