"""Sparse tensors and the operators on them."""
