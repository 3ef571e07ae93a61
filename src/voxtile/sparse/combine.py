"""Operators that join sets of sites, or cut one down."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

import torch
from torch import Tensor

from voxtile.runtime.compiling import traceable
from voxtile.sparse.checks import check_same_batch, float_features
from voxtile.sparse.geometry import Geometry
from voxtile.sparse.pool import pool_along
from voxtile.sparse.tensor import SparseTensor, check_sparse


@traceable
def sparse_add(*tensors: SparseTensor) -> SparseTensor:
    """The sum, on the sorted union of the sites. Its `dense()` is the sum of theirs."""
    _check_alike(tensors)
    widths = [x.features.shape[1] for x in tensors]
    if len(set(widths)) > 1:
        raise ValueError(f"tensors must have equally many channels, got {widths}")
    return _on_union(tensors, partial(reduce, operator.add))


@traceable
def sparse_cat(*tensors: SparseTensor) -> SparseTensor:
    """The channels side by side, on the sorted union of the sites. A missing site gives zeros."""
    _check_alike(tensors)
    return _on_union(tensors, partial(torch.cat, dim=1))


@traceable
def prune(x: SparseTensor, keep: Tensor) -> SparseTensor:
    """The rows at which the bool mask `keep` is true, in their order."""
    check_sparse("x", x)
    if not isinstance(keep, Tensor) or keep.dtype != torch.bool:
        got = keep.dtype if isinstance(keep, Tensor) else type(keep).__name__
        raise TypeError(f"keep must be a bool tensor, got {got}")
    if (keep.shape, keep.device) != (x.features.shape[:1], x.device):
        raise ValueError(
            f"keep has shape {tuple(keep.shape)} on {keep.device} "
            f"for {len(x.features)} rows on {x.device}"
        )
    rows = torch.nonzero(keep)[:, 0]
    return SparseTensor.on(x.domain.picked(rows), x.features.index_select(0, rows))


def _check_alike(tensors: Sequence[SparseTensor]) -> None:
    if not tensors:
        raise ValueError("give one sparse tensor or more")
    for index, x in enumerate(tensors):
        name = f"tensors[{index}]"
        float_features(name, x)
        check_same_batch(name, x, "tensors[0]", tensors[0])
        if x.shape != tensors[0].shape:
            raise ValueError(f"{name} has shape {x.shape} but tensors[0] has {tensors[0].shape}")


def _on_union(
    tensors: Sequence[SparseTensor], join: Callable[[list[Tensor]], Tensor]
) -> SparseTensor:
    domains, features = [x.domain for x in tensors], [x.features for x in tensors]
    if all(domain is domains[0] for domain in domains):  # their rows meet as they are
        domains, features = domains[:1], [join(features)]
    union = domains[0].union(*domains[1:])
    same_site = Geometry.centred(len(tensors[0].shape), 1, 1)
    moved = [
        pool_along(domain.onto(union, same_site, to_fine=False), domain, rows, "sum")
        for domain, rows in zip(domains, features, strict=True)
    ]
    return SparseTensor.on(union, join(moved) if len(moved) > 1 else moved[0])
