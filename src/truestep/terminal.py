"""Showing a model's or a server's text on a terminal or in a log, which would obey its control characters."""

_C0 = {code: 0x2400 + code for code in range(0x20)}  # Unicode has a picture of each
_C1 = dict.fromkeys(range(0x7F, 0xA0), 0xFFFD)
_HARMLESS = _C0 | _C1 | {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}


def harmless(text: str) -> str:
    return text.translate(_HARMLESS)


def excerpt(text: str) -> str:
    """One short, harmless line."""
    return harmless(" ".join(text.split())[:300])
