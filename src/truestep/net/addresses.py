"""The addresses and keys of servers."""

import ipaddress
import re
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from truestep.errors import ConfigError

# A supervisor puts a descriptor here, to which its server writes a line with its URL once it serves.
URL_PIPE_VARIABLE = "_TRUESTEP_URL_PIPE"

# No user or query: a URL is logged and shown, and they may hold secrets.
_URL = re.compile(r"https?://([\w.-]+|\[[\da-f:.]+\])(:\d+)?(/[\w.~%/:+=,-]*)?", re.ASCII | re.IGNORECASE)


def base_url(text: object, source: str) -> str:
    """One spelling for each server: no `/v1`, and no final slash."""
    if isinstance(text, str) and _URL.fullmatch(text):
        with suppress(ValueError):  # a port or an IPv6 address that is out of range
            if (parts := urlsplit(text)).port != 0 and host_of(text).encode("idna"):
                return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/').removesuffix('/v1')}"
    shown = "one with a user, a password or a query" if re.search("[@?]", str(text)) else f"{text!r:.200}"
    raise ConfigError(f"{source} takes a URL such as http://127.0.0.1:8000, not {shown}")


def check_key(name: str, key: object) -> None:
    if key is not None and not (isinstance(key, str) and re.fullmatch(r"[^\x00-\x1f\x7f]+", key)):
        raise ConfigError(f"{name} must be one line of text, and not empty")


def authorization(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def host_of(url: str) -> str:
    return urlsplit(url).hostname or ""


def is_loopback(host: str) -> bool:
    if address := _address(host):
        return address.is_loopback
    return host.lower().rstrip(".").rpartition(".")[2] == "localhost"


def is_wildcard(host: str) -> bool:
    return bool((address := _address(host)) and address.is_unspecified)


def is_local(host: str) -> bool:
    """Whether the address names whichever machine uses it, so that others cannot reach us by it."""
    return is_loopback(host) or is_wildcard(host)


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(OSError, ValueError):
        return ipaddress.IPv4Address(socket.inet_aton(host))  # which also reads `127.1` and `0`
    with suppress(ValueError):
        address = ipaddress.IPv6Address(host)
        return address.ipv4_mapped or address
    return None
