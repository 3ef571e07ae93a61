"""Checks that the sparse operators share."""

import torch
from torch import Tensor

from voxtile.arguments import PerAxis, per_axis
from voxtile.dtypes import FLOATS
from voxtile.sparse.geometry import Geometry
from voxtile.sparse.rulebook.domain import Step
from voxtile.sparse.tensor import SparseTensor, check_sparse


def check_floats(name: str, value: Tensor, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor) or value.dtype not in FLOATS:
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a float16, bfloat16, float32 or float64 tensor, got {got}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device} but x is on {device}")


def float_features(name: str, value: SparseTensor) -> Tensor:
    if not isinstance(value, SparseTensor):
        check_sparse(name, value)
    features = value._features
    if features.dtype not in FLOATS:
        check_floats(f"{name}.features", features)
    return features


def check_same_batch(name: str, x: SparseTensor, other_name: str, other: SparseTensor) -> None:
    check_sparse(name, x)
    if x.device != other.device:
        raise ValueError(f"{name} is on {x.device} but {other_name} is on {other.device}")
    if x.batch_size != other.batch_size:
        raise ValueError(
            f"{name} has batch_size {x.batch_size} but {other_name} has {other.batch_size}"
        )


def check_batch(batch: Tensor, points: Tensor) -> None:
    """That it can name each point's sample."""
    if not isinstance(batch, Tensor) or batch.dtype not in (torch.int32, torch.int64):
        raise TypeError("batch must be an int32 or int64 tensor")
    if (batch.shape, batch.device) != ((len(points),), points.device):
        raise ValueError(
            f"batch has shape {tuple(batch.shape)} on {batch.device} "
            f"for {len(points)} points on {points.device}"
        )


def check_samples(lowest: int, highest: int, batch_size: int) -> None:
    if lowest < 0 or highest >= batch_size:
        raise ValueError(f"batch must lie in 0..{batch_size - 1}, got {lowest}..{highest}")


def step_up(
    x: SparseTensor, geometry: Geometry, onto: SparseTensor | None, output_padding: PerAxis
) -> Step:
    """To the sites of `onto` or, without it, to all the finer sites that `x` reaches."""
    extra = per_axis("output_padding", output_padding, len(x.shape))
    if min(extra) < 0 or (onto is not None and any(extra)):
        raise ValueError(f"output_padding must be 0 or more, and 0 with onto, got {extra}")
    if onto is None:
        return x.domain.finer(geometry, extra)
    check_same_batch("onto", onto, "x", x)
    if len(onto.shape) != len(x.shape) or not x.domain.is_coarser(onto.domain, geometry):
        raise ValueError(
            f"a convolution of onto (shape {onto.shape}) with {geometry} "
            f"does not give the shape of x, {x.shape}"
        )
    return x.domain.onto(onto.domain, geometry, to_fine=True)


def refuse_second_derivative(operator: str) -> None:
    """For backward passes that autograd cannot see into."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{operator} has no second derivative (create_graph=True)")
