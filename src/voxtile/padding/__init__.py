"""Padding: index rules on each axis, their kernels, and the portable path."""
