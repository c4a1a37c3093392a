"""Batch files and the terminal chat, run in process or against a server."""
