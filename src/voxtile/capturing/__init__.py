"""A whole network as one CUDA graph that takes any scan.

The model runs once while its operators are recorded and checked. That tape then runs on buffers of
a fixed capacity, with row counts and grids on the device, inside the graph.
"""
