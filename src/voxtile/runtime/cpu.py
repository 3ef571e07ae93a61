"""Whether compiled loops can serve CPU tensors. Nothing here imports Numba at import time."""

import ctypes
import sys
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from voxtile.runtime.operator import is_plain, is_watched

OLDEST_NUMBA = 0, 68


@cache
def openmp_entry() -> Any:
    """What runs a C function on each of PyTorch's own threads, or None.

    Those spin while idle, and would take the cores from a pool of ours. With Numba's pool, a
    forked data loader would abort at the user's own parallel loops.
    """
    if sys.platform != "linux":
        return None
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if entry is not None:
        entry.restype = None
        entry.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    return entry


@cache
def has_cpu_kernels() -> bool:
    try:
        numba = import_module("numba")
    except Exception:  # it is missing, or was built for another NumPy
        return False
    is_usable = numba.version_info.short >= OLDEST_NUMBA and not numba.config.DISABLE_JIT
    return bool(is_usable and openmp_entry())


def suits_cpu_kernels(rows: Tensor, *others: Tensor | None) -> bool:
    return (
        rows.is_cpu
        and rows.dtype != torch.float64
        and not is_watched()
        and all(tensor is None or is_plain(tensor) for tensor in (rows, *others))
        and has_cpu_kernels()
    )
