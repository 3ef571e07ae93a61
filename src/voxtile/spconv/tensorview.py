"""The part of `cumm.tensorview` that callers of spconv use."""

from enum import Enum
from types import SimpleNamespace
from typing import Any

from numpy.typing import NDArray


class Tensor:
    """An array on its way to or from a CPU voxeliser."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    @property
    def shape(self) -> list[int]:
        return list(self._array.shape)

    @property
    def ndim(self) -> int:
        return self._array.ndim

    def dim(self, axis: int) -> int:
        return int(self._array.shape[axis])

    def numpy(self) -> NDArray[Any]:
        return self._array.copy()

    def numpy_view(self) -> NDArray[Any]:
        return self._array


def from_numpy(array: NDArray[Any]) -> Tensor:
    return Tensor(array)


class Activation(Enum):
    None_ = 0
    ReLU = 1
    Sigmoid = 2
    LeakyReLU = 3


gemm = SimpleNamespace(Activation=Activation)
