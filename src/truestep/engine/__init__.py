"""The loop that runs requests, and the interfaces to it."""
