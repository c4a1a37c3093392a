"""Runs a fleet on Ray, which places and restarts the processes. Their traffic is plain HTTP."""
