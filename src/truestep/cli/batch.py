"""`truestep batch`."""


def batch() -> None:
    """Run a file of requests."""
    raise NotImplementedError
