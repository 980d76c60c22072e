"""Graph convolution in the Laplacian eigenbasis, for PyTorch Geometric."""

from . import compat, plot  # noqa: F401
from .basis.cache import basis_cache
from .comparison.compare import compare
from .functional.encodings import node_eigenvalues, spectral_diagonal
from .functional.fields import cell_gradients, harmonic_extension
from .functional.fourier import from_spectrum, spectral_energy, to_spectrum
from .functional.laplacian_eigenbasis import laplacian_eigenbasis
from .functional.matrix_eigenbasis import matrix_eigenbasis
from .functional.signatures import heat_kernel_signature
from .functional.spectral_filter import spectral_filter
from .functional.spectral_kernel import spectral_kernel
from .hierarchy.coarsen import coarsen
from .hierarchy.level import Level, get_level
from .hierarchy.pool import cluster_pool, cluster_unpool
from .lookup import custom_ops  # noqa: F401 (recorded programs call them by name)
from .mesh.eigenbasis import check_mesh_eigenbasis, fixed_vertices
from .mesh.files.read import from_meshio
from .mesh.files.values import cells_to_vertices, vertices_to_cells
from .mesh.files.write import to_meshio
from .mesh.shape import VolumeData
from .nn.galerkin_conv import GalerkinConv
from .nn.locally_connected_conv import LocallyConnectedConv
from .nn.spatio_spectral_conv import SpatioSpectralConv
from .nn.spatio_spectral_net import SpatioSpectralNet
from .nn.spectral_bruna_conv import SpectralBrunaConv
from .nn.spectral_bruna_net import SpectralBrunaNet
from .nn.spectral_unet import SpectralUNet
from .nn.surface_conv import SurfaceConv
from .nn.surface_net import SurfaceNet
from .parts.eigenbasis import distributed_eigenbasis
from .parts.load import load_basis_view
from .parts.view import basis_view
from .transforms.add_heat_kernel_signature import AddHeatKernelSignature
from .transforms.add_laplacian_eigenbasis import AddLaplacianEigenbasis
from .transforms.add_mesh_eigenbasis import AddMeshEigenbasis
from .transforms.add_spectral_encoding import AddSpectralEncoding
from .transforms.hierarchical_cluster_pool import HierarchicalClusterPool

__version__ = '0.4.0'

__all__ = [
    'AddHeatKernelSignature',
    'AddLaplacianEigenbasis',
    'AddMeshEigenbasis',
    'AddSpectralEncoding',
    'GalerkinConv',
    'HierarchicalClusterPool',
    'Level',
    'LocallyConnectedConv',
    'SpatioSpectralConv',
    'SpatioSpectralNet',
    'SpectralBrunaConv',
    'SpectralBrunaNet',
    'SpectralUNet',
    'SurfaceConv',
    'SurfaceNet',
    'VolumeData',
    'basis_cache',
    'basis_view',
    'cell_gradients',
    'cells_to_vertices',
    'check_mesh_eigenbasis',
    'cluster_pool',
    'cluster_unpool',
    'coarsen',
    'compare',
    'distributed_eigenbasis',
    'fixed_vertices',
    'from_meshio',
    'from_spectrum',
    'get_level',
    'harmonic_extension',
    'heat_kernel_signature',
    'laplacian_eigenbasis',
    'load_basis_view',
    'matrix_eigenbasis',
    'node_eigenvalues',
    'plot',
    'spectral_diagonal',
    'spectral_energy',
    'spectral_filter',
    'spectral_kernel',
    'to_meshio',
    'to_spectrum',
    'vertices_to_cells',
]
