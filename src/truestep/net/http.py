"""The HTTP client. It uses no proxy, keeps no cookie and follows no redirect."""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from aiohttp import ClientResponse, ClientSession
from aiohttp.http import HttpProcessingError

from truestep.errors import excerpt
from truestep.net.replies import (
    HttpReply,
    OutOfDescriptorsError,
    PeerError,
    RefusedError,
    UnreachableError,
    UntrustedError,
)

# Shorter than other servers keep an idle connection, which is 5 s for many.
KEEP_ALIVE_SECONDS = 4.0
_SILENCE_SECONDS = 10

NETWORK_ERRORS = (aiohttp.ClientError, HttpProcessingError, OSError)

Payload = bytes | AsyncIterable[bytes]


def open_session(
    headers: Mapping[str, str] | None = None, reuse: bool = True, **timeouts: float
) -> ClientSession:
    """Call it on the event loop that will use it. `timeouts` are aiohttp's; by default there are none."""
    reusing: dict[str, Any] = {"keepalive_timeout": KEEP_ALIVE_SECONDS} if reuse else {"force_close": True}
    return ClientSession(
        # With a limit on connections, a probe could wait behind the requests.
        connector=aiohttp.TCPConnector(
            limit=0, ssl=_tls(os.environ.get("SSL_CERT_FILE")), socket_factory=_socket, **reusing
        ),
        timeout=aiohttp.ClientTimeout(**timeouts),
        cookie_jar=aiohttp.DummyCookieJar(),  # or one caller's cookies would go out with another's request
        headers={"Accept-Encoding": "identity", **(headers or {})},
    )


async def send(
    http: ClientSession, url: str, body: Payload | None, headers: Mapping[str, str], method: str = "POST"
) -> ClientResponse:
    """Returns once the reply's headers have come. A request with no body is a GET."""
    if body is None:
        return await http.get(url, headers=headers, allow_redirects=False)
    headers = {"Content-Type": "application/json", **headers}
    return await http.request(method, url, data=body, headers=headers, allow_redirects=False)


@asynccontextmanager
async def request(
    http: ClientSession, url: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
) -> AsyncIterator[ClientResponse]:
    """A reply to read piece by piece. Leaving early closes the connection, which stops the server's work."""
    try:
        async with await send(http, url, body, headers or {}) as response:
            yield response
    except (aiohttp.ClientError, HttpProcessingError) as error:
        if isinstance(error, aiohttp.SocketTimeoutError):
            raise PeerError(f"it sent nothing for {http.timeout.sock_read:g} s") from None
        raise explain(error) from None


async def fetch(
    http: ClientSession, url: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
) -> HttpReply:
    async with request(http, url, body, headers) as response:
        return HttpReply(response.status, response.content_type, await response.read(), response.headers)


def fetch_blocking(url: str, seconds: float, headers: Mapping[str, str] | None = None) -> HttpReply:
    """One GET, for a thread that has no event loop."""

    async def get() -> HttpReply:
        async with open_session() as http, asyncio.timeout(seconds):
            return await fetch(http, url, headers=headers)

    try:
        return asyncio.run(get())
    except TimeoutError:
        raise PeerError(f"it sent nothing for {seconds:g} s") from None


async def takes_connections(url: str, seconds: float) -> bool:
    """The kernel takes them for a process that has frozen, but not for one that has ended."""
    parts = urlsplit(url)
    try:
        async with asyncio.timeout(seconds):
            port = parts.port or (443 if parts.scheme == "https" else 80)
            _, writer = await asyncio.open_connection(parts.hostname, port)
    except OSError:  # which a time-out is too
        return False
    writer.close()
    return True


def explain(error: Exception) -> PeerError:
    """One of `NETWORK_ERRORS`, in words for a user."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        advice = "for a private authority, set SSL_CERT_FILE"
        return UntrustedError(f"its certificate is not trusted ({error.certificate_error}): {advice}")
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return OutOfDescriptorsError("this process has no descriptor left for a connection (ulimit -n)")
    if type(error) is aiohttp.ClientConnectorError and error.errno in errno.errorcode:
        kind = RefusedError if error.errno == errno.ECONNREFUSED else UnreachableError
        return kind(f"cannot connect: {os.strerror(error.errno or 0)}")
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return UnreachableError(f"cannot connect: {excerpt(str(error))}")
    if isinstance(error, aiohttp.ClientResponseError):
        return PeerError("its reply is not HTTP")
    return PeerError("the connection broke")


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """The kernel asks after a silent connection, which breaks if the other machine has rebooted or gone."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPINTVL"):
        if hasattr(socket, name):  # macOS lacks the first
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _SILENCE_SECONDS)
    return made


@cache
def _tls(_certificates: str | None) -> ssl.SSLContext:
    """Made once for each value of SSL_CERT_FILE, since loading certificates is slower than most requests."""
    return ssl.create_default_context()
