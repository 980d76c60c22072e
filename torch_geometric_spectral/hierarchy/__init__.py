"""Hierarchies: ever coarser versions of a graph or a shape, and pooling between them.

Each *level* groups the nodes of the level below into clusters, and has one node for
each cluster. Level 0 groups the nodes of the original graph.

``build.py`` computes the levels, with the clusters of ``matching.py``, ``covering.py``
or ``custom.py``. ``stored.py`` defines how they are kept on ``Data``, and ``verify.py``
checks that they still belong to it. Users read them through ``level.py``, ``pool.py``
and ``coarsen.py``. After edge dropout, ``dropout.py`` sums a level's edges anew.
"""
