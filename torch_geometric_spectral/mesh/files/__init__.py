"""Converts the meshes of simulation files, as meshio holds them, to ``Data`` and back.

In this folder a *cell* is one of the file's own, such as a hexahedron, and a *node* is
one of its points. The triangles or tetrahedra into which a cell is split are its
*pieces*. A second-order cell has *middles* beside its corners: nodes in the middle of
an edge, of a face or of the whole cell.

``read.py`` has ``from_meshio``. It takes the groups from ``groups.py``, and the
attributes' names from ``names.py``. ``split.py`` makes the pieces, by ``polygons.py``
or ``solids.py``, for the cell types of ``kinds.py``. ``record.py`` keeps the file's
cells on the ``Data``, for ``to_meshio`` in ``write.py`` and for ``values.py``.
"""
