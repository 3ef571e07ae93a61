"""The operators of 3D networks for PyTorch, on Triton kernels."""

from voxtile import models, nn
from voxtile.io import read_columns, read_points
from voxtile.sparse.conv.ops import rulebook, sparse_conv, sparse_conv_transpose, submanifold_conv
from voxtile.sparse.rulebook.book import Rulebook
from voxtile.sparse.tensor import SparseTensor
from voxtile.sparse.voxelize import Voxels, voxelize

__all__ = [
    "Rulebook",
    "SparseTensor",
    "Voxels",
    "models",
    "nn",
    "read_columns",
    "read_points",
    "rulebook",
    "sparse_conv",
    "sparse_conv_transpose",
    "submanifold_conv",
    "voxelize",
]
