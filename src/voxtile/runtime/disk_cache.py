"""Faults of Triton's cache folder, which Triton reports obscurely or not at all."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from json import JSONDecodeError

import triton

# Of an ELF file: where its two tables start, then the size and number of entries in each.
_TABLES = struct.Struct("<32x2Q6x4H")


def check_whole(binary: bytes) -> None:
    """The driver takes no length, and would read past the end of a binary that was cut short."""
    programs, sections, *sizes = _TABLES.unpack_from(binary.ljust(_TABLES.size, b"\xff"))
    if len(binary) < max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]):
        raise EOFError("a compiled kernel is cut short")


@contextmanager
def naming_faults() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, JSONDecodeError) as error:
        raise RuntimeError(
            f"Triton cannot use its cache in {triton.knobs.cache.dir} "
            f"({type(error).__name__}: {error}). If that folder is damaged, delete it. "
            "If it cannot be written, set TRITON_CACHE_DIR to one that can"
        ) from error
