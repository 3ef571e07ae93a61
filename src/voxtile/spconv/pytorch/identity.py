"""The module that changes nothing."""

from torch import nn


class Identity(nn.Identity):
    """A plain module, so `SparseSequential` gives it the features."""
