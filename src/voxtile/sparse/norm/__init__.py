"""Batch normalisation of rows in training, with a residual and ReLU in the same passes."""
