"""ReLU on any strides."""
