"""Decides what each step computes, and where it is cached. No tensors and no I/O."""
