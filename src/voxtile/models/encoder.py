"""The 3D backbone of LiDAR detectors."""

from voxtile.models.blocks import ResidualBlock, norm_relu
from voxtile.nn import Sequential, SparseConv, SparseModule, SubmanifoldConv
from voxtile.sparse.tensor import SparseTensor


def _stage(entry: SparseConv | SubmanifoldConv, blocks: int = 2) -> Sequential:
    width = entry.out_channels
    residuals = (ResidualBlock(width, width, bias=True) for _ in range(blocks))
    return Sequential(entry, *norm_relu(width), *residuals)


class Encoder(SparseModule):
    """The layers of OpenPCDet's VoxelResBackBone8x: 21 convolutions, on axes (z, y, x).

    The output has 128 channels. It is 8 times coarser in y and x, and about 16 times in z.
    """

    def __init__(self, in_channels: int = 4) -> None:
        super().__init__()
        self.stages = Sequential(
            _stage(SubmanifoldConv(in_channels, 16, bias=False)),
            _stage(SparseConv(16, 32, 3, stride=2, padding=1, bias=False)),
            _stage(SparseConv(32, 64, 3, stride=2, padding=1, bias=False)),
            _stage(SparseConv(64, 128, 3, stride=2, padding=(0, 1, 1), bias=False)),
            _stage(SparseConv(128, 128, (3, 1, 1), stride=(2, 1, 1), bias=False), blocks=0),
        )

    def forward(self, x: SparseTensor) -> SparseTensor:
        out: SparseTensor = self.stages(x)
        return out
