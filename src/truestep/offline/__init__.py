"""Files of requests, run in process or against a server."""
