"""Turns images into embeddings, once each: here, or on encoder workers."""
