"""Networks in the style of OpenPCDet, Pointcept, Point Transformer V3 and TRELLIS.

They are written once against spconv's interface, with the habits of those projects, and built
for either library.
"""

from collections import OrderedDict
from types import SimpleNamespace

import torch
from torch import nn


def networks(spconv, activation=nn.ReLU):
    def norm(channels):
        return nn.BatchNorm1d(channels, eps=1e-3, momentum=0.01)

    def unit(conv):
        return spconv.SparseSequential(conv, norm(conv.out_channels), activation())

    class Residual(spconv.SparseModule):
        def __init__(self, inputs, outputs, key, bias=False):
            super().__init__()
            self.skip = spconv.SparseSequential(nn.Identity())
            if inputs != outputs:
                projection = spconv.SubMConv3d(inputs, outputs, 1, bias=False)
                self.skip = spconv.SparseSequential(projection, norm(outputs))
            self.convs = nn.ModuleList(
                spconv.SubMConv3d(width, outputs, 3, padding=1, bias=bias, indice_key=key)
                for width in (inputs, outputs)
            )
            self.activate = activation()
            self.norms = nn.ModuleList(norm(outputs) for _ in range(2))

        def forward(self, x):
            out = self.convs[0](x)
            out = self.convs[1](out.replace_feature(self.activate(self.norms[0](out.features))))
            total = self.norms[1](out.features) + self.skip(x).features
            return out.replace_feature(self.activate(total))

    def encoder(widths=(16, 32, 64, 128)):
        """VoxelResBackBone8x."""
        stages = [unit(spconv.SubMConv3d(4, widths[0], 3, bias=False, indice_key="subm1"))]
        for level, width in enumerate(widths, 1):
            if level > 1:
                window = {"stride": 2, "padding": (0, 1, 1) if level == 4 else 1, "bias": False}
                key = f"spconv{level}"
                stages.append(
                    unit(spconv.SparseConv3d(widths[level - 2], width, 3, **window, indice_key=key))
                )
            stages += [Residual(width, width, f"res{level}", bias=True) for _ in range(2)]
        last = spconv.SparseConv3d(width, width, (3, 1, 1), (2, 1, 1), bias=False, indice_key="out")
        return spconv.SparseSequential(*stages, unit(last))

    class UNet(nn.Module):
        """SpUNet."""

        def __init__(
            self, stem=32, down=((32, 2), (64, 3), (128, 4), (256, 6)), up=(96, 96, 128, 256)
        ):
            super().__init__()
            self.stem = unit(
                spconv.SubMConv3d(4, stem, 5, padding=1, bias=False, indice_key="stem")
            )
            self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
            widths = [stem, *(width for width, _ in down)]
            for level, (width, blocks) in enumerate(down):
                keyed = {"bias": False, "indice_key": f"spconv{level + 1}"}
                stage = OrderedDict(
                    entry=unit(spconv.SparseConv3d(widths[level], width, 2, 2, **keyed))
                )
                stage |= {
                    f"block{i}": Residual(width, width, f"subm{level + 1}") for i in range(blocks)
                }
                self.down.append(spconv.SparseSequential(stage))
                below, own = (*up, width)[level + 1], up[level]
                self.up.append(unit(spconv.SparseInverseConv3d(below, own, 2, **keyed)))
                pair = (Residual(c, own, f"subm{level}") for c in (own + widths[level], own))
                self.merge.append(spconv.SparseSequential(*pair))
            self.final = spconv.SubMConv3d(up[0], 20, 1, padding=1)

        def forward(self, x):
            skips = [self.stem(x)]
            for stage in self.down:
                skips.append(stage(skips[-1]))
            x = skips.pop()
            for up, merge in zip(self.up[::-1], self.merge[::-1], strict=True):
                x = up(x)
                x = merge(x.replace_feature(torch.cat([x.features, skips.pop().features], 1)))
            return self.final(x)

    class VoxelNeXt(nn.Module):
        """Scales coordinates in place, joins two levels, and flattens them for a 2-D head."""

        def __init__(self):
            super().__init__()
            self.fine = unit(spconv.SubMConv3d(4, 8, 3, indice_key="fine"))
            self.coarse = spconv.SparseSequential(
                unit(spconv.SparseConv3d(8, 8, 2, 2, indice_key="down")),
                Residual(8, 8, "coarse"),
            )
            self.spread = unit(spconv.SparseConv2d(8, 8, 3, 1, 1, indice_key="flat"))
            self.head = nn.Sequential(unit(spconv.SubMConv2d(8, 8, 3)), spconv.SubMConv2d(8, 3, 1))

        def forward(self, x):
            fine = self.fine(x)
            coarse = self.coarse(fine)
            coarse.indices[:, 1:] *= 2
            fine = fine.replace_feature(torch.cat([fine.features, coarse.features]))
            fine.indices = torch.cat([fine.indices, coarse.indices])
            cells, rows = fine.indices[:, [0, 2, 3]].unique(dim=0, return_inverse=True)
            flat = fine.features.new_zeros(len(cells), 8).index_add(0, rows, fine.features)
            x = spconv.SparseConvTensor(flat, cells, fine.spatial_shape[1:], fine.batch_size)
            return self.head(self.spread(x))

    class PointTransformer(nn.Module):
        """A wide stem, then one convolution in each block. Pooling happens outside the library."""

        def __init__(self):
            super().__init__()
            self.stem = spconv.SubMConv3d(4, 8, 5, padding=1, bias=False, indice_key="stem")
            self.blocks = nn.ModuleList(
                spconv.SparseSequential(
                    spconv.SubMConv3d(8, 8, 3, indice_key=f"stage{level}"),
                    nn.Linear(8, 8),
                    nn.LayerNorm(8),
                )
                for level in (0, 1, 1, 0)
            )

        def forward(self, x):
            x = self.stem(x)
            x = x + self.blocks[0](x)
            halved = torch.cat([x.indices[:, :1], x.indices[:, 1:] >> 1], 1)
            cells, rows = halved.unique(dim=0, return_inverse=True)
            cells, rows = cells.flip(0), len(cells) - 1 - rows
            pooled = x.features.new_zeros(len(cells), 8).index_add(0, rows, x.features)
            shape = (cells[:, 1:].amax(0) + 96).tolist()
            low = spconv.SparseConvTensor(
                features=pooled, indices=cells, spatial_shape=shape, batch_size=x.batch_size
            )
            low = self.blocks[2](self.blocks[1](low))
            return self.blocks[3](x + low.features[rows])

    def rewrapped(x, features):
        """A new tensor around the same parts, as TRELLIS makes for every layer."""
        parts = x.indices, x.spatial_shape, x.batch_size, x.grid, x.voxel_num, x.indice_dict
        out = spconv.SparseConvTensor(x.features.reshape(len(x.features), -1), *parts)
        out._features = features
        for name in [
            "benchmark",
            "benchmark_record",
            "thrust_allocator",
            "_timer",
            "force_algo",
            "int8_scale",
        ]:
            setattr(out, name, getattr(x, name))
        return out

    class Trellis(nn.Module):
        """Layers with no key, then each voxel split in eight under a key that the 1x1 shares."""

        def __init__(self):
            super().__init__()
            native = spconv.ConvAlgo.Native
            self.flow = nn.ModuleList(spconv.SubMConv3d(c, 12, 3, algo=native) for c in (4, 12, 12))
            self.wide = spconv.SubMConv3d(12, 6, 3, indice_key="res")
            self.skip = spconv.SubMConv3d(12, 6, 1, indice_key="res")

        def forward(self, x):
            for conv in self.flow:
                x = conv(rewrapped(x, nn.functional.silu(x.features)))
            corners = torch.ones(1, 2, 2, 2).nonzero().to(x.indices)
            cells = (x.indices * corners.new_tensor([1, 2, 2, 2]))[:, None] + corners
            shape = list(cells.flatten(0, 1).amax(0)[1:] + 1)
            x = spconv.SparseConvTensor(
                x.features.repeat_interleave(8, 0), cells.flatten(0, 1), shape, x.batch_size
            )
            out = self.wide(x)
            return rewrapped(
                out, out.features + self.skip(out.replace_feature(x.features)).features
            )

    return SimpleNamespace(
        encoder=encoder, unet=UNet, voxelnext=VoxelNeXt, ptv3=PointTransformer, trellis=Trellis
    )
