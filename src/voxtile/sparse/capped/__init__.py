"""Voxelization with caps on voxels and on points in a voxel: first come, first kept."""
