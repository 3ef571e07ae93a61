"""The operators of 3D networks for PyTorch, on Triton kernels."""

from voxtile import models, nn
from voxtile.activation.ops import relu, relu_
from voxtile.gemm.ops import matmul, matmul_chain
from voxtile.gemm.tile_padding import TilePadding
from voxtile.io import read_columns, read_points
from voxtile.padding.ops import pad, pad_to_multiple, replication_pad3d
from voxtile.sparse.conv.ops import rulebook, sparse_conv, sparse_conv_transpose, submanifold_conv
from voxtile.sparse.rulebook.book import Rulebook
from voxtile.sparse.tensor import SparseTensor
from voxtile.sparse.voxelize import Voxels, voxelize
from voxtile.takeover import use_kernels

__all__ = [
    "Rulebook",
    "SparseTensor",
    "TilePadding",
    "Voxels",
    "matmul",
    "matmul_chain",
    "models",
    "nn",
    "pad",
    "pad_to_multiple",
    "read_columns",
    "read_points",
    "relu",
    "relu_",
    "replication_pad3d",
    "rulebook",
    "sparse_conv",
    "sparse_conv_transpose",
    "submanifold_conv",
    "use_kernels",
    "voxelize",
]
