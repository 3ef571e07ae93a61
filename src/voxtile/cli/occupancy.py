"""Whether a voxel size suits a scan."""

from voxtile.sparse.conv.ops import rulebook
from voxtile.sparse.tensor import SparseTensor

LEAST_VOXELS = 32  # with fewer, a network's deep levels have nothing to normalise
CROWDED_POINTS = 100
LONELY_TAPS = 1.5


def describe(points: int, voxels: SparseTensor, voxel_size: float) -> str:
    """The counts, with advice if they are poor. Raises if no network could use the voxels."""
    count = len(voxels.features)
    if count < LEAST_VOXELS:
        raise ValueError(
            f"voxels of {voxel_size:g} turn {points:,} points into only {count}, "
            f"and a network needs {LEAST_VOXELS}: give a smaller --voxel-size or a larger scan"
        )
    taps = float((rulebook(voxels, 3, submanifold=True).input_rows >= 0).sum()) / count
    text = (
        f"{points:,} points, {count:,} voxels of {voxel_size:.3g}, {taps:.1f} of 27 taps occupied"
    )
    if points > CROWDED_POINTS * count:
        return f"{text}\nThese voxels hold very many points each: try a smaller --voxel-size"
    if taps < LONELY_TAPS:
        return f"{text}\nFew of these voxels touch another: try a larger --voxel-size"
    return text
