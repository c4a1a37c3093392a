"""The default back end: C++ kernels whose results never depend on the batch, threads or CPU."""
