import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from torch_geometric_spectral import basis_cache

settings.register_profile(
    'quick',
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile('quick')


def pytest_configure(config):
    """Gives each worker of pytest-xdist one thread, since they fill the cores."""
    if config.getoption('numprocesses', None):
        for library in ('OMP', 'MKL', 'OPENBLAS'):
            os.environ[f'{library}_NUM_THREADS'] = '1'


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    basis_cache.clear()


@pytest.fixture(scope='session')
def data_dir(tmp_path_factory):
    """A writable copy of the real data sets."""
    if not os.environ.get('SPECTRAL_DATA'):
        pytest.skip('SPECTRAL_DATA does not name a data folder')
    source, target = Path(os.environ['SPECTRAL_DATA']), tmp_path_factory.mktemp('data')
    for file in source.rglob('*'):
        if file.is_file() and not {'MNIST', 'processed'} & set(file.parts):
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    return target
