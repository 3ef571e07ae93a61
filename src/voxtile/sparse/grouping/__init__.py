"""Points sorted into voxels, for `voxelize`: in PyTorch, and in kernels."""
