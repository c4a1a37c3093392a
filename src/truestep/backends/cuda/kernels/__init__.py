"""Triton kernels, each with the function that launches it.

They may be captured in a graph, so a launch depends only on shapes, never on what a tensor holds. None is
specialised on a count of rows, so a model compiles only one variant for each size of tile. Rows may be
strided, but columns are adjacent. Offsets into activations, weights and caches are 64 bits wide. No row's
arithmetic depends on its neighbours, unless a launcher chooses its tiles by their number.
"""
