"""Points sorted into voxels, for `voxelize`: in NumPy, and in kernels."""
