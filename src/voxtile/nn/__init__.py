"""Modules over voxtile's operators."""

from voxtile.nn.containers import Sequential, SparseModule
from voxtile.nn.conv import SparseConv, SparseConvTranspose, SparseInverseConv, SubmanifoldConv
from voxtile.nn.dense import Pad, PadToMultiple, ReLU, ReplicationPad3d
from voxtile.nn.linear import MLP, Linear
from voxtile.nn.pool import GlobalPool, SparseAvgPool, SparseMaxPool, SparseUnpool

__all__ = [
    "MLP",
    "GlobalPool",
    "Linear",
    "Pad",
    "PadToMultiple",
    "ReLU",
    "ReplicationPad3d",
    "Sequential",
    "SparseAvgPool",
    "SparseConv",
    "SparseConvTranspose",
    "SparseInverseConv",
    "SparseMaxPool",
    "SparseModule",
    "SparseUnpool",
    "SubmanifoldConv",
]
