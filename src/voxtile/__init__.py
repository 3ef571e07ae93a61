"""The operators of 3D networks for PyTorch, on Triton kernels."""

from voxtile import models, nn
from voxtile.activation.ops import relu, relu_
from voxtile.capturing.captured import capture
from voxtile.capturing.tape import CaptureError
from voxtile.checkpoints import convert_spconv_weights
from voxtile.gemm.ops import matmul, matmul_chain
from voxtile.gemm.tile_padding import TilePadding
from voxtile.io import read_columns, read_points
from voxtile.padding.ops import pad, pad_to_multiple, replication_pad3d
from voxtile.sparse.capped.ops import CappedVoxels, voxelize_capped
from voxtile.sparse.combine import prune, sparse_add, sparse_cat
from voxtile.sparse.conv.ops import rulebook, sparse_conv, sparse_conv_transpose, submanifold_conv
from voxtile.sparse.pool import global_pool, sparse_avg_pool, sparse_max_pool, sparse_unpool
from voxtile.sparse.rulebook.book import Rulebook
from voxtile.sparse.sample import sample_voxels
from voxtile.sparse.tensor import SparseTensor
from voxtile.sparse.voxelize import Voxels, voxelize
from voxtile.takeover import use_kernels

__all__ = [
    "CappedVoxels",
    "CaptureError",
    "Rulebook",
    "SparseTensor",
    "TilePadding",
    "Voxels",
    "capture",
    "convert_spconv_weights",
    "global_pool",
    "matmul",
    "matmul_chain",
    "models",
    "nn",
    "pad",
    "pad_to_multiple",
    "prune",
    "read_columns",
    "read_points",
    "relu",
    "relu_",
    "replication_pad3d",
    "rulebook",
    "sample_voxels",
    "sparse_add",
    "sparse_avg_pool",
    "sparse_cat",
    "sparse_conv",
    "sparse_conv_transpose",
    "sparse_max_pool",
    "sparse_unpool",
    "submanifold_conv",
    "use_kernels",
    "voxelize",
    "voxelize_capped",
]
