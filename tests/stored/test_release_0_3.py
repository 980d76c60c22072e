"""What release 0.3 stored opens in this one, with its outputs and gradients."""

import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch

import torch_geometric_spectral as package
from tests import graphs as G
from tests.fixtures import programs
from tests.fixtures import release_0_3 as release
from tests.stored.entries import only_hits

FOLDER = Path(__file__).parents[1] / 'fixtures' / 'format_3'

pytestmark = pytest.mark.filterwarnings('error::UserWarning:torch_geometric')


def load(name):
    return torch.load(FOLDER / name, weights_only=False)


def from_checkpoint(model, name):
    model.load_state_dict(torch.load(FOLDER / name, weights_only=True))
    return model


def layers():
    return from_checkpoint(release.Layers(), 'checkpoint.pt')


def networks():
    return from_checkpoint(release.networks(), 'fields_checkpoint.pt')


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=5e-4)


def assert_all_results(datasets):
    found = programs.results(layers(), lambda: release.inputs(datasets))
    assert_close(found, load('results.pt'))
    found = {
        'fields': release.field_results(networks(), datasets),
        'functions': release.function_results(layers(), datasets),
    }
    assert_close(found, load('recorded.pt'))


@pytest.mark.parametrize(
    'open_model',
    [
        lambda: load('pickled.pt')[0],
        lambda: torch.jit.script(load('pickled.pt')[0]),
        lambda: torch.jit.load(FOLDER / 'script.pt'),
        lambda: torch.export.load(FOLDER / 'exported.pt2').module(),
    ],
    ids=['pickle', 'pickle, then scripted', 'script', 'export'],
)
def test_models(open_model):
    assert_close(programs.results(open_model(), release.inputs), load('results.pt'))


def test_pickled_field_networks():
    found = release.field_results(load('fields_pickled.pt'))
    assert_close(found, load('recorded.pt')['fields'])


@pytest.mark.parametrize('source', [networks, lambda: load('fields_pickled.pt')])
def test_field_networks_that_are_saved_again(source):
    """They keep their scale, and go on ignoring the values on fixed vertices."""
    old, new = source(), release.networks()
    new.load_state_dict(dict(old.state_dict()))
    for nets in (new, pickle.loads(pickle.dumps(old))):
        assert_close(release.field_results(nets), load('recorded.pt')['fields'])

    fresh = release.networks()
    new.load_state_dict(fresh.state_dict())
    assert_close(release.field_results(new), release.field_results(fresh))


def test_processed_data_sets(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / 'copy')
    steps = release.transforms()
    datasets = {name: G.Stored(folder / name, None, steps[name]) for name in steps}
    assert_all_results(datasets)

    # Old and new items share a batch.
    fresh = release.processed()
    assert_all_results({name: [datasets[name][0], *fresh[name][1:]] for name in steps})


def test_cache_entries(tmp_path):
    folder = shutil.copytree(FOLDER / 'cache', tmp_path / 'cache')
    with only_hits(folder):
        assert_all_results(release.processed(folder))


@pytest.mark.skipif(sys.platform != 'linux', reason="names Linux's loopback")
def test_a_script_on_a_stored_solve_over_ranks(tmp_path):
    folder = shutil.copytree(FOLDER / 'cache', tmp_path / 'cache')
    with only_hits(folder):
        found = release.results_over_ranks(torch.jit.load(FOLDER / 'script.pt'), folder)
    assert_close(found, load('results.pt'))


def test_pickled_transforms():
    steps = load('pickled.pt')[1]
    assert repr(steps) == repr(release.transforms())
    raw = release.raw()
    assert_all_results({name: [*map(steps[name], raw[name])] for name in raw})


def test_a_pickled_batch_of_volumes():
    for old, new in zip(load('batch.pt').to_data_list(), release.raw()['volumes']):
        assert torch.equal(old.tetra, new.tetra)
        assert torch.equal(package.fixed_vertices(old.eigenbasis), new.wall)


def test_every_name_that_a_pickle_may_hold():
    assert load('names.pt').items() <= release.public_names().items()
