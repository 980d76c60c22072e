"""A cache entry that an earlier release got wrong is solved again, and no other."""

import shutil

from torch.testing import assert_close

from tests import meshes as M
from tests.fixtures.thin_0_2 import FOLDER, SOUND, TORN
from tests.stored.entries import only_hits


def test_a_plate_that_release_0_2_tore(tmp_path):
    folder = shutil.copytree(FOLDER / 'torn', tmp_path / 'cache')
    values = M.basis(TORN, 3, cache_dir=folder)['values']
    assert len(values) == len([*folder.glob('*.safetensors')]) == 1
    assert_close(values, M.basis(TORN, 3)['values'])
    with only_hits(folder):
        assert_close(M.basis(TORN, 3, cache_dir=folder)['values'], values)


def test_a_plate_that_it_solved_rightly(tmp_path):
    folder = shutil.copytree(FOLDER / 'sound', tmp_path / 'cache')
    with only_hits(folder):
        values = M.basis(SOUND, 3, cache_dir=folder)['values']
    assert_close(values, M.basis(SOUND, 3)['values'], atol=1e-3, rtol=1e-3)
