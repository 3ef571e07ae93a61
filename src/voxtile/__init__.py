"""The operators of 3D networks for PyTorch, on Triton kernels."""

from voxtile.sparse.conv.ops import rulebook, sparse_conv, sparse_conv_transpose, submanifold_conv
from voxtile.sparse.rulebook.book import Rulebook
from voxtile.sparse.tensor import SparseTensor
