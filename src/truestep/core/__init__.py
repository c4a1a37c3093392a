"""The step loop, and all that it decides: what to compute, where it is cached, and who gets the result.

Read `engine.py` first. Nothing here loads a model or knows which back end runs it.
"""
