"""Sparse convolution: one gather-multiply product, and one product for the weight gradient."""
