"""The disk cache: one safetensors file, an *entry*, for each Laplacian and its options.

Several processes may share a folder, and any of them may be killed. So an entry is
written under another name and then renamed, and is checked against a digest when read.
"""

import contextlib
import json
import os
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Optional, Union

import torch
import xxhash
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from ..devices import to_device
from ..laplacians.laplacian import Laplacian
from .compute import basis_key, build_basis
from .stamp import check_format, read_stamp
from .stored import BasisDict, read_basis

CacheDir = Union[str, os.PathLike, None]
BLOCK_ROWS = 1024  # Each block of this many rows can be read and checked by itself.


def check_cache_dir(cache_dir: CacheDir) -> Optional[str]:
    if cache_dir is None:
        return None
    if not isinstance(cache_dir, (str, os.PathLike)):
        raise ValueError(f"'cache_dir' must be a path or None (got {cache_dir!r}).")
    return os.fspath(cache_dir)


def load_or_build(
    laplacian: Laplacian,
    k: int,
    dtype: torch.dtype,
    device: torch.device,
    cache_dir: Optional[str],
    tol: Optional[float] = None,
) -> BasisDict:
    """Reads the basis from ``cache_dir``, or else builds it and stores it there. Unlike
    the result of ``build_basis``, it lies on ``device``."""
    if cache_dir is None:
        return to_device(build_basis(laplacian, k, dtype, device, tol), device)

    name = basis_key(laplacian, k, dtype, tol)
    path = Path(cache_dir).expanduser() / f'{name}.safetensors'
    # Most calls find the entry, and need no lock. A damaged one is reported below.
    with contextlib.suppress(Damaged):
        if (basis := _read_sound(path, laplacian)) is not None:
            return to_device(basis, device)

    with locked(path):
        try:  # Another process may have solved it while this one waited.
            if (basis := _read_sound(path, laplacian)) is not None:
                return to_device(basis, device)
        except Damaged as error:
            warnings.warn(
                f"The cache entry '{path}' is damaged ({error}), and is being "
                f'computed again.',
                stacklevel=2,
            )
        basis = build_basis(laplacian, k, dtype, device, tol)
        write_entry(path, basis)
        return to_device(basis, device)


def _read_sound(path: Path, laplacian: Laplacian) -> Optional[BasisDict]:
    """As :func:`read_entry`, but an entry that is known to be wrong counts as none."""
    if (basis := read_entry(path)) is None:
        return None
    version = int(read_stamp(read_basis(basis).stamp).version[0])
    return None if laplacian.was_solved_wrongly(version) else basis


@contextlib.contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Makes other processes wait for ``entry``, if the file system has locks."""
    lock = entry.with_suffix('.lock')
    was_begun = os.path.exists(lock)  # Another process has started on this entry.
    with contextlib.ExitStack() as stack:
        stack.callback(_remove, lock)
        # We go on if we cannot make the folder or the lock. Without a lock a graph is
        # at worst solved twice, and without a folder 'write_entry' gives the warning.
        with contextlib.suppress(OSError, NotImplementedError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            # filelock's fallback counts as locked while its file exists, so it would
            # block for ever after its holder was killed.
            stack.enter_context(FileLock(lock, fallback_to_soft=False))
            if was_begun:  # A killed process may have left half an entry.
                for leftover in entry.parent.glob(f'{entry.stem}.*.tmp'):
                    _remove(leftover)
        yield


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


class Damaged(Exception):
    """An entry is not what was written."""


def digest(path: Path, version: str, tensors: BasisDict) -> str:
    """Returns a hash of an entry's name, format and tensors. Since it covers the
    format, damage to that number is not mistaken for the work of a newer release."""
    state = xxhash.xxh3_128(f'{path.stem} {version}'.encode())
    for name, tensor in sorted(tensors.items()):
        state.update(f' {name} {tensor.dtype} {list(tensor.shape)}'.encode())
        if tensor.numel() > 0:
            state.update(tensor.flatten().view(torch.uint8).numpy().data)
    return state.hexdigest()


def block_digest(block: torch.Tensor) -> str:
    state = xxhash.xxh3_64(f'{block.dtype} {list(block.shape)}'.encode())
    state.update(block.flatten().view(torch.uint8).numpy().data)
    return state.hexdigest()


def read_entry(path: Path) -> Optional[BasisDict]:
    """Returns the entry's basis, or ``None`` if the file does not exist. It raises
    ``Damaged`` if the file is unreadable or does not match its digest."""
    if not os.path.isfile(path):
        return None
    try:
        with safe_open(path, framework='pt') as file, torch.device('cpu'):
            header = file.metadata() or {}
            # The tensors are copied, since a mapped file could change after the check.
            basis = {name: file.get_tensor(name).clone() for name in file.keys()}
    except (SafetensorError, OSError, RuntimeError, ValueError) as error:
        raise Damaged(error) from error
    version = header.get('format', '')
    if header.get('digest') != digest(path, version, basis):
        raise Damaged('its digest is wrong')
    check_format(int(version), f"The cache entry '{path}'")
    return basis


def write_entry(path: Path, basis: BasisDict) -> None:
    """Stores a basis. A large one also gets a digest for each block of rows, so that
    ``load_basis_view`` can read and check a part of it. A failure is only a warning."""
    stored = read_basis(basis)
    version = str(read_stamp(stored.stamp).version[0])
    header = {'format': version, 'digest': digest(path, version, basis)}
    if len(stored.vectors) > BLOCK_ROWS:
        blocks = {
            k: [*map(block_digest, t.split(BLOCK_ROWS))] for k, t in basis.items()
        }
        header['blocks'] = json.dumps(blocks)
    temporary = path.with_suffix(f'.{uuid.uuid4().hex}.tmp')
    try:
        temporary.write_bytes(save(basis, header))
        os.replace(temporary, path)
    except (SafetensorError, OSError) as error:
        warnings.warn(
            f"Cannot write to the cache '{path.parent}' "
            f'({getattr(error, "strerror", error)}), so the eigenbasis will be '
            f"computed again next time. Free some space, or change 'cache_dir'.",
            stacklevel=3,
        )
    finally:
        _remove(temporary)
