"""Reductions over a row's neighbours in which channels do not mix: pooling, depthwise, sampling."""
