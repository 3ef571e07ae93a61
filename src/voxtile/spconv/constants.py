"""Switches that callers set. Nothing reads them: rows are always sorted, and PyTorch rules TF32."""

SPCONV_USE_DIRECT_TABLE = True
SPCONV_ALLOW_TF32 = False
