"""spconv 2.3.8's module tree over voxtile's engine: `import voxtile.spconv.pytorch as spconv`."""

from voxtile.spconv import constants
from voxtile.spconv.core import AlgoHint, ConvAlgo

__version__ = "2.3.8"  # callers parse it as numbers, so it takes no suffix
SPCONV_VERSION_NUMBERS = [int(part) for part in __version__.split(".")]

__all__ = ["SPCONV_VERSION_NUMBERS", "AlgoHint", "ConvAlgo", "constants"]
