"""`voxtile.spconv.tensorview`, under cumm's name."""

import sys

from voxtile.spconv import tensorview

sys.modules["cumm.tensorview"] = tensorview
