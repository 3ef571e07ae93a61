"""Changes to the set of sites."""

import torch

from voxtile.runtime.compiling import untraced
from voxtile.spconv.pytorch.core import SparseConvTensor, native
from voxtile.spconv.pytorch.modules import SparseModule


class RemoveDuplicate(SparseModule):
    """Keeps the first row at each site."""

    @untraced
    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        lowest = native(x)[0].domain.on_stream().duplicates.owners
        return x.select_by_index(lowest == torch.arange(len(lowest), device=lowest.device))
