"""Tensor parallelism: a back end made of one process for each device, of which models know nothing."""
