"""Calling other servers: the HTTP client, their replies and event streams, and a pool of probed peers."""
