"""Loads a model onto a back end, and runs its steps."""
