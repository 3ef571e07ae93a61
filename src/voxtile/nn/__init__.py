"""Modules over voxtile's operators."""

from voxtile.nn.containers import Sequential, SparseModule
from voxtile.nn.conv import SparseConv, SparseConvTranspose, SparseInverseConv, SubmanifoldConv

__all__ = [
    "Sequential",
    "SparseConv",
    "SparseConvTranspose",
    "SparseInverseConv",
    "SparseModule",
    "SubmanifoldConv",
]
