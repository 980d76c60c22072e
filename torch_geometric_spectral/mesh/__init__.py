"""All about shapes: meshes of triangles or tetrahedra, and point clouds.

A *cell* is a triangle or a tetrahedron, and a mesh of tetrahedra is a *volume*.

``shape.py`` reads a shape from ``Data``. ``domain.py`` joins the copies of a vertex
(``weld.py``) and periodic sides (``periodic.py``), and marks the vertices on which the
modes must be zero. ``unread.py``, ``defects.py`` and ``sampling.py`` refuse shapes that
would give wrong modes. They measure the cells with ``cells.py``, and find the boundary
with ``matching.py``. ``choose.py`` calls all of these, and picks a Laplacian from
``cotangent.py`` or ``delaunay.py``. Its matrices and ``gradients.py`` share one list of
sides, from ``pattern.py``. ``eigenbasis.py`` solves for the modes, and ``levels.py``
carries them over to the levels of a hierarchy.

The other files serve each step of training. ``elements.py`` measures the cells in
torch, ``sizes.py`` the components, and ``wiring.py`` lists how the cells hang together.
On these build ``edges.py`` for local messages, ``galerkin.py`` for the solve in a
learned medium, and ``extension.py`` for values on fixed vertices. ``padded.py``
arranges the modes of a batch of shapes for the field network.
"""
