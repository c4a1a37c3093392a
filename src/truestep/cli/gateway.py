"""`truestep gateway`."""


def gateway() -> None:
    """One address for a fleet of servers."""
    raise NotImplementedError
