"""The sum of tensors with different sites."""

from collections.abc import Iterable, Iterator

from voxtile.runtime.compiling import untraced
from voxtile.sparse import combine
from voxtile.sparse.tensor import SparseTensor
from voxtile.spconv.pytorch.core import SparseConvTensor, check_tensor, native
from voxtile.spconv.pytorch.placement import Placement


def _natives(tensors: Iterable[SparseConvTensor]) -> Iterator[SparseTensor]:
    """Indices that several tensors share are checked once, since a check waits for the GPU."""
    found: dict[tuple[object, ...], SparseTensor] = {}
    for x in tensors:
        check_tensor(x)
        key = x._placement, x.batch_size, *x.spatial_shape
        if key not in found:
            found[key], located = native(x)
            if located.shift:
                raise ValueError("sparse_add needs every site inside spatial_shape and batch_size")
        yield found[key].with_features(x.features)


@untraced
def sparse_add(*tensors: SparseConvTensor) -> SparseConvTensor:
    """On the sorted union of the sites. If that adds none to the largest tensor, its keys stay."""
    total = combine.sparse_add(*_natives(tensors))
    largest = max(tensors, key=lambda x: x.features.shape[0])
    out = largest.replace_feature(total.features)
    out._placement = Placement.on(total.domain)
    if out.features.shape[0] != largest.features.shape[0]:
        out.indice_dict = {}
    return out


sparse_add_hash_based = sparse_add
