"""The eigenbasis: its stored format, its two Fourier transforms and its caches.

- ``compute`` makes a basis as a dictionary of tensors, and ``stored`` reads that
  dictionary into a typed record.
- ``stamp`` identifies the graph that a basis came from, and ``verify`` checks the basis
  against a layer's options and edges.
- ``layout`` plans the products with the eigenvectors, and ``basis`` carries them out.
  ``sparse`` does so instead for a batch of small graphs on the CPU.
- ``cache`` keeps results in memory, and ``disk`` keeps them in files.
"""
