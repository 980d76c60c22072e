"""Chooses the attribute under which each field or group of a file is stored."""

import warnings
from collections import Counter

from torch_geometric.data import Batch, Data

from .record import RECORD

# PyG or this package gives these attributes a meaning of their own.
_RESERVED = frozenset(
    f'x pos face tetra ptr edge_attr edge_weight adj adj_t eigenbasis hierarchy '
    f'{RECORD}'.split()
)


def attribute_names(entries: list[tuple[str, str]]) -> list[str]:
    """Returns an attribute for each pair of a name and a prefix, and warns of those
    that differ from the name. The first entry of a name keeps it, and later ones get
    their prefix. A name that would be misread loses its leading underscores, or else is
    written in capitals."""
    empty = Data()
    taken = Counter(name for name, _ in entries)
    seen, names, changes = set(), [], []
    for given, prefix in entries:
        name = prefix + given if given in seen else given
        if name.startswith('_'):  # PyG would drop it from a batch, as private.
            name = name.lstrip('_') or 'unnamed'
        if _is_misread(name, empty):
            name = name.upper()
        if name != given or given in seen:
            while taken[name] or _is_misread(name, empty):
                name += '_'
            taken[name] += 1
            changes.append(f'{given!r} as {name!r}')
        seen.add(given)
        names.append(name)
    if changes:
        warnings.warn(
            f"'from_meshio' stores {', '.join(changes)}, since the file uses such a "
            f'name twice or PyG would misread it. To choose another name, rename the '
            f'field or group in the meshio mesh.',
            stacklevel=3,
        )
    return names


def _is_misread(name: str, empty: Data) -> bool:
    """PyG shifts an attribute in a batch if its name holds 'index' or 'batch', and a
    method or property of the same name would hide it."""
    if name in _RESERVED or 'index' in name or 'batch' in name:
        return True
    if name in ('y', 'time'):  # These properties just return what is stored.
        return False
    return any(name in dir(owner) for owner in (empty, empty._store, Batch))
