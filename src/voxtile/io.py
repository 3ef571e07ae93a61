"""Point cloud files, read through the libraries that know their formats."""

import io
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

Columns = dict[str, NDArray[Any]]
POSITION = "x", "y", "z"
_PLY_BYTES = {b"char": 1, b"short": 2, b"half": 2, b"int": 4, b"float": 4, b"double": 8}


def read_points(
    path: str | os.PathLike[str],
    *,
    fields: Sequence[str] | None = None,
    columns: int | Sequence[str] | None = None,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The points of a PLY, OBJ, PCD, LAS, LAZ, NumPy or raw .bin file: [N, 3 + attributes].

    x, y and z come first, then the attributes named in `fields`, or else all in the file's order.
    The result is float32, or float64 where float32 would round a value.
    A .bin file needs its `columns`, as a count or as names, and its `dtype` (default float32).
    """
    table = read_columns(path, columns=columns, dtype=dtype)
    names = [*POSITION, *(n for n in (table if fields is None else fields) if n not in POSITION)]
    if missing := [name for name in names if name not in table]:
        raise ValueError(f"{path} has no field {missing[0]!r}, only {', '.join(table)}")
    wide = np.result_type(np.float32, *(table[name].dtype for name in names))
    return torch.from_numpy(np.stack([table[name] for name in names], axis=1, dtype=wide))


def read_columns(
    path: str | os.PathLike[str],
    *,
    columns: int | Sequence[str] | None = None,
    dtype: DTypeLike | None = None,
) -> Columns:
    """The same files as `read_points`, as one NumPy array for each field, by name."""
    path = Path(path)
    suffix = path.suffix.lower()
    reader: Callable[[Path], Columns]
    if suffix == ".bin":
        reader = partial(_read_raw, columns=columns, dtype=np.dtype(dtype or np.float32))
    elif suffix not in _READERS:
        raise ValueError(f"{path}: the extension must be .bin or one of {', '.join(_READERS)}")
    elif columns is not None or dtype is not None:
        raise ValueError(f"{path}: columns and dtype describe .bin files only")
    else:
        reader = _READERS[suffix]
    if path.stat().st_size == 0:
        raise ValueError(f"{path} is empty")
    try:
        table = reader(path)
    except ModuleNotFoundError as error:
        hint = f"reading {suffix} files needs {error.name}: pip install 'voxtile[tools]'"
        raise ModuleNotFoundError(hint, name=error.name) from error
    except (OSError, MemoryError):
        raise
    except _Refusal as error:
        raise ValueError(f"{path}: {error}") from None
    except Exception as error:  # each library fails on a bad file in ways of its own
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise ValueError(f"{path} is cut short or not a valid {suffix} file ({cause})") from error
    if missing := [name for name in POSITION if name not in table]:
        raise ValueError(f"{path} has no field {missing[0]!r}, only {', '.join(table)}")
    return table


class _Refusal(Exception):
    """A fault in a file that we can name ourselves."""


def _check_count(found: int, declared: int) -> None:
    if found != declared:
        raise _Refusal(f"the header declares {declared} points, but the file holds {found}")


def _flattened(arrays: Columns) -> Columns:
    """The numeric fields, with a column for each element of those that have several."""
    table: Columns = {}
    for name, values in arrays.items():
        if values.dtype.kind in "biuf":
            parts = values.T if values.ndim == 2 else [values]
            table |= {f"{name}_{i}" if len(parts) > 1 else name: p for i, p in enumerate(parts)}
    return table


def _fields(records: NDArray[Any]) -> Columns:
    return _flattened({name: records[name] for name in records.dtype.names or ()})


def _matrix_columns(matrix: NDArray[Any]) -> Columns:
    if matrix.ndim != 2 or matrix.shape[1] < 3 or matrix.dtype.kind not in "iuf":
        raise _Refusal(f"points must be numbers [N, 3 or more], got {matrix.dtype} {matrix.shape}")
    names = [*POSITION, *(f"column_{index}" for index in range(3, matrix.shape[1]))]
    return dict(zip(names, matrix.T, strict=True))


def _read_raw(path: Path, columns: int | Sequence[str] | None, dtype: np.dtype[Any]) -> Columns:
    count = len(columns) if isinstance(columns, Sequence) else columns
    if not isinstance(count, int) or isinstance(columns, str) or count < 3:
        raise _Refusal(
            "a .bin file has no header, so columns must give 3 or more columns, as a count or as "
            f"names (KITTI has 4, nuScenes 5), got {columns!r}"
        )
    if (size := path.stat().st_size) % (count * dtype.itemsize):
        raise _Refusal(f"{size} bytes are not a whole number of rows of {count} {dtype} columns")
    table = _matrix_columns(np.fromfile(path, dtype).reshape(-1, count))
    if not isinstance(columns, Sequence):
        return table
    if len(set(columns)) < count:
        raise _Refusal(f"columns repeats a name: {columns!r}")
    return dict(zip(columns, table.values(), strict=True))


def _read_numpy(path: Path) -> Columns:
    with path.open("rb") as file:
        stored = np.load(file)
        arrays = {"": stored} if isinstance(stored, np.ndarray) else dict(stored)
    if len(arrays) == 1:
        (array,) = arrays.values()
        return _fields(array) if array.dtype.names else _matrix_columns(array)
    if "x" not in arrays or any(a.shape[:1] != arrays["x"].shape for a in arrays.values()):
        raise _Refusal(f"needs one array, or x, y, z and others as long; has {', '.join(arrays)}")
    return _flattened(arrays)


def _read_ply(path: Path) -> Columns:
    from trimesh.exchange.ply import load_ply

    content = io.BytesIO(_ply_of_vertices(path.read_bytes()))
    loaded = load_ply(content, fix_texture=False, skip_materials=True)
    if "vertices" not in loaded:
        raise _Refusal("it has no vertices")
    # The raw element keeps every property, in the type that the file gives it.
    vertex = loaded["metadata"]["_ply_raw"]["vertex"]
    _check_count(len(loaded["vertices"]), vertex["length"])
    table = {name: vertex["data"][name] for name in vertex["properties"]}
    for name, values in table.items():
        if values.dtype == object and "LIST" not in vertex["properties"][name]:
            raise _Refusal(f"some vertices lack their {name}: a line is cut short")
    return _flattened(table)


def _ply_of_vertices(content: bytes) -> bytes:
    """trimesh fails on blank lines, comments outside UTF-8 and binary faces of mixed sizes."""
    end = re.search(rb"^end_header[ \r]*\n", content, re.MULTILINE)
    if end is None:
        raise _Refusal("it is cut short or not a PLY file: there is no end_header line")
    header, data = content[: end.start()], content[end.end() :]
    header = re.sub(rb"(?m)^(comment|obj_info)\b.*\n", b"", header)
    if odd := re.search(rb"(?m)^property +(?!list )\S+ +\S+ +\S.*", header):  # trimesh skips it
        raise _Refusal(f"a property's name has a space: {odd[0].decode(errors='replace')!r}")
    start, *elements = re.split(rb"(?m)^(?=element\s)", header)
    if b"ascii" in start:
        data = re.sub(rb"(?m)^\s*\n", b"", data)
    elif elements and elements[0].split()[1] == b"vertex" and b" list " not in elements[0]:
        kinds = re.findall(rb"property\s+u?([a-z]+)(\d*)", elements[0])
        row = sum(int(bits) // 8 if bits else _PLY_BYTES[kind] for kind, bits in kinds)
        size = row * int(elements[0].split()[2])
        if len(elements) > 1 or data[size : size + 3] in (b"\n", b"\r\n"):
            header, data = start + elements[0], data[:size]
    return header + b"end_header\n" + data


def _read_obj(path: Path) -> Columns:
    from trimesh.exchange.obj import load_obj

    # Given faces, trimesh would split vertices at seams and drop those that no face uses.
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = [words for line in file if (words := line.split("#")[0].split())[:1] == ["v"]]
    if not lines or min(map(len, lines)) < 4:
        raise _Refusal("it has no vertices, or one with fewer than 3 coordinates")
    loaded = load_obj(io.StringIO("".join(" ".join(words) + "\n" for words in lines)))
    _check_count(len(loaded["vertices"]), len(lines))
    colours = loaded.get("vertex_colors")
    return _matrix_columns(loaded["vertices"]) | (
        {} if colours is None else dict(zip(("red", "green", "blue"), colours.T, strict=True))
    )


def _read_pcd(path: Path) -> Columns:
    from pypcd4 import PointCloud

    content = path.read_bytes()
    end = content.find(b"\nDATA ") + 1  # pypcd4 fails on comments outside UTF-8
    content = re.sub(rb"(?m)^#.*\n", b"", content[:end]) + content[end:]
    if b"DATA ascii" in content[:4096]:  # pypcd4 takes exactly one space between values
        content = b"\n".join(b" ".join(line.split()) for line in content.splitlines())
    cloud = PointCloud.from_fileobj(io.BytesIO(content))
    records = np.atleast_1d(cloud.pc_data)
    _check_count(len(records), cloud.metadata.points)
    table: Columns = {}
    for name, values in _fields(records).items():
        if name in ("rgb", "rgba") and values.itemsize == 4:  # bytes packed in a float or integer
            shifts = {"red": 16, "green": 8, "blue": 0} | ({"alpha": 24} if name == "rgba" else {})
            table |= {c: (values.view(np.uint32) >> s).astype(np.uint8) for c, s in shifts.items()}
        elif not name.startswith("#"):  # pypcd4's name for padding
            table[name] = values
    return table


def _read_las(path: Path) -> Columns:
    import laspy

    with laspy.open(path) as reader:
        declared = reader.header.point_count
        scan = reader.read()
    _check_count(len(scan.points), declared)
    # X, Y and Z are stored integers. x, y and z are those scaled and offset, in float64.
    names = [n.lower() if n in ("X", "Y", "Z") else n for n in scan.point_format.dimension_names]
    return _flattened({name: np.asarray(scan[name]) for name in names})


_READERS = {
    ".las": _read_las,
    ".laz": _read_las,
    ".npy": _read_numpy,
    ".npz": _read_numpy,
    ".obj": _read_obj,
    ".pcd": _read_pcd,
    ".ply": _read_ply,
}
