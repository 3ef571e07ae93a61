"""The pads that `pad.py` times. Amounts are in `F.pad`'s order."""

from typing import NamedTuple

import torch

CAUSAL = 1, 1, 1, 1, 2, 0
VIDEO = 1, 128, 17, 256, 256
MODES = "replicate", "constant", "reflect", "circular", "symmetric"


class Case(NamedTuple):
    shape: tuple
    amounts: tuple = CAUSAL
    mode: str = "replicate"
    dtype: torch.dtype = torch.float16
    channels_last: bool = False

    def __str__(self):
        shape, amounts = (",".join(map(str, values)) for values in self[:2])
        layout = ", channels-last" * self.channels_last
        return f"({shape}) by ({amounts}), {self.mode}, {str(self.dtype)[6:]}{layout}"

    def empty(self, device):
        layout = torch.channels_last_3d if self.channels_last else torch.contiguous_format
        return torch.empty(self.shape, dtype=self.dtype, device=device, memory_format=layout)


def variants(shape, amounts=CAUSAL):
    """Every mode in both element sizes and, for video, both layouts."""
    return [
        Case(shape, amounts, mode, dtype, channels_last)
        for channels_last in (False, True)[: 1 + (len(shape) == 5 and shape[1] > 1)]
        for dtype in (torch.float16, torch.float32)
        for mode in MODES
    ]


VIDEOS = [
    (VIDEO, CAUSAL),
    ((1, 512, 9, 128, 128), CAUSAL),
    ((1, 96, 6, 480, 832), CAUSAL),
    ((1, 128, 24, 480, 848), CAUSAL),
    ((1, 128, 17, 720, 1280), CAUSAL),
]
AWKWARD = [
    ((1, 128, 17, 255, 253), CAUSAL),
    ((1, 3, 81, 480, 832), CAUSAL),
    ((64, 256, 16, 16, 16), (1,) * 6),
    ((20_000_000, 3), (1, 1)),
    ((64, 540, 960, 3), (0, 0, 1, 1, 1, 1)),
    ((256, 256, 256, 3), (1,) * 6),
    ((33, 1279, 1281), (0, 0, 0, 0, 2, 1)),
    ((4, 4, 4, 4, 8, 16, 32, 64), (1, 1, 0, 0, 1, 1, 0, 0, 0, 0, 2, 0)),
    ((4, 4, 4, 4, 8, 16, 32, 64), (1,) * 16),
    ((64, 1024, 1024), (9, 6, 10, 5, 9, 7)),
]
# Shapes that the tiles were not tuned on.
UNTUNED = [
    ((2, 320, 5, 135, 240), CAUSAL),
    ((3, 45, 61, 97, 101), (2,) * 6),
    ((16, 64, 300, 300), (3,) * 4),
    ((12, 5_000_001), (512, 512)),
    ((700_000, 9, 9), (1,) * 4),
    ((8191, 8193), (0, 7, 0, 1)),
]
