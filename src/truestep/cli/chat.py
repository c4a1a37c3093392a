"""`truestep chat`."""


def chat() -> None:
    """Chat in the terminal."""
    raise NotImplementedError
