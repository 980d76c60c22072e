"""Computes the lowest eigenvalues and eigenvectors of sparse symmetric matrices.

The input is a ``Problem``, the matrix of one connected component, and the output is its
``Spectrum``. Nothing here knows of PyG's ``Data``, so graphs and meshes share it all.

Start reading at ``spectra``. It sends small components to ``dense``. For a large one,
``sparse`` chooses a filter (``polynomial`` or ``inverse``), ``rounds`` runs ``lanczos``
on that filter, and ``check`` tests the result. Large volumes go to ``multigrid``
instead, and so do large surfaces whose eigenvalues may be approximate.

These words have one meaning throughout:

- A *mode* is an eigenvector with its eigenvalue. Its *ordinal* is its position in the
  component's ascending spectrum, counted from 0.
- The *band* is the wanted, lowest part of the spectrum. Its *top* is the highest wanted
  eigenvalue, and its *width* is the distance from its lowest eigenvalue to the top. One
  mode more is wanted than is kept, so the top is also the first dropped eigenvalue.
- The *null vector* is an eigenvector of the eigenvalue 0 that is known without a solve,
  such as the constant vector for the Laplacian ``D - W``.
- The *copies* of a repeated eigenvalue are its occurrences in the spectrum.
- A *block* is a tall matrix whose columns are vectors that are worked on together. Its
  *width* is its number of columns.
- The *residual* of an approximate mode is ``A x - λ x``, or that vector's length.
- A *filter* is a function of the matrix. It has the same eigenvectors, and its
  eigenvalues are called *responses*.
- A *round* is one run of the Lanczos iteration, with one filter.
- A *penalty* is a huge diagonal entry, which holds all low modes near zero at its node.
  Finite-element codes fix a boundary in that way.
- The *host* is the CPU, and a *rank* is a process of a ``torch.distributed`` group.

In formulas, ``x'`` is the transpose of ``x``.
"""
