"""Gives a spectral filter its gradient to the edge weights, or to a mesh's positions.

Autograd cannot follow the eigensolver, so the backward pass is written by hand.
``eigenpairs.py`` finds the modes that it needs. From the gradient to the filter's
output, ``perturbation.py`` computes the gradient to the Laplacian, with the help of
``resolvent.py``. From that, ``weights.py`` computes the gradient to the weights.
``backward.py`` attaches these steps to autograd, and ``learned.py`` offers them to the
layers as a ``Basis``.

A mesh's weights and masses are functions of its positions. ``shape.py`` takes the same
steps for them, and ``geometry.py`` stands in for ``weights.py``.
"""
