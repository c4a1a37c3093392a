"""The GPU back end: the eager one, with Triton kernels, CUDA graphs and two steps in flight."""
