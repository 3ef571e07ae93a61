"""The sum of tensors with different sites."""

from voxtile.runtime.compiling import untraced
from voxtile.sparse import combine
from voxtile.spconv.pytorch.core import SparseConvTensor, native
from voxtile.spconv.pytorch.placement import Placement


@untraced
def sparse_add(*tensors: SparseConvTensor) -> SparseConvTensor:
    """On the sorted union of the sites. If that adds none to the largest tensor, its keys stay."""
    found = [native(x) for x in tensors]
    if any(located.shift for _, located in found):
        raise ValueError("sparse_add needs every site inside spatial_shape and batch_size")
    total = combine.sparse_add(*(x for x, _ in found))
    largest = max(tensors, key=lambda x: len(x.features))
    out = largest.replace_feature(total.features)
    out._placement = Placement.on(total.domain)
    if len(out.features) != len(largest.features):
        out.indice_dict = {}
    return out


sparse_add_hash_based = sparse_add
