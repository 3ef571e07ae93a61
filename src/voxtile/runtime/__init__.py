"""Facts about devices, and the launching of kernels on them."""
