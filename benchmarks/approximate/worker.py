"""Times one call of the transform, with whichever package is on the path.

It is run as a script, with a mesh's file, a limit in seconds, and the transform's
options as JSON. It prints its result as JSON.
"""

import json
import resource
import signal
import sys
import time

import numpy as np
import psutil
import torch
from torch_geometric.data import Data

import torch_geometric_spectral as spectral


def main(path: str, limit: str, options: str) -> None:
    arrays = np.load(path)
    cells = torch.from_numpy(arrays['cells']).long().T.contiguous()
    name = 'tetra' if len(cells) == 4 else 'face'
    data = Data(pos=torch.from_numpy(arrays['points']), **{name: cells})
    transform = spectral.AddMeshEigenbasis(**json.loads(options))

    # A small solve loads the code. Writing 5 to this file resets the peak of memory.
    ring = torch.stack([torch.arange(1000), torch.arange(1000).roll(1)])
    spectral.laplacian_eigenbasis(ring, symmetrize=True)
    with open('/proc/self/clear_refs', 'w') as file:
        file.write('5')
    before = psutil.Process().memory_info().rss
    signal.alarm(int(limit))
    start = time.perf_counter()
    basis = transform(data).eigenbasis
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    largest = int(basis['component'].mode().values)
    values = basis['values'][largest, : basis['count'][largest]].tolist()
    memory = peak / sum(tensor.nbytes for tensor in basis.values())
    print(json.dumps({'seconds': seconds, 'memory': memory, 'values': values}))


if __name__ == '__main__':
    main(*sys.argv[1:])
