"""Modules over voxtile's operators."""

from voxtile.nn.containers import Sequential, SparseModule
from voxtile.nn.conv import SparseConv, SparseConvTranspose, SparseInverseConv, SubmanifoldConv
from voxtile.nn.dense import Pad, PadToMultiple, ReLU, ReplicationPad3d

__all__ = [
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
