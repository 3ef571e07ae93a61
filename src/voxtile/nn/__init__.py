"""Modules over voxtile's operators."""

from voxtile.nn.containers import Sequential, SparseModule
from voxtile.nn.conv import SparseConv, SparseConvTranspose, SparseInverseConv, SubmanifoldConv
from voxtile.nn.dense import Pad, PadToMultiple, ReLU, ReplicationPad3d
from voxtile.nn.linear import MLP, Linear

__all__ = [
    "MLP",
    "Linear",
    "Pad",
    "PadToMultiple",
    "ReLU",
    "ReplicationPad3d",
    "Sequential",
    "SparseConv",
    "SparseConvTranspose",
    "SparseInverseConv",
    "SparseModule",
    "SubmanifoldConv",
]
