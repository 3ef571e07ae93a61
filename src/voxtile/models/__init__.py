"""The two reference networks."""

from voxtile.models.encoder import Encoder
from voxtile.models.unet import UNet

__all__ = ["Encoder", "UNet"]
