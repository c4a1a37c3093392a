"""Fetches images from the hosts that the operator lists, within a size and a deadline."""

import asyncio
import re
import string
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING
from urllib.parse import quote, urljoin, urlsplit

from yarl import URL

from truestep.declarations import check_setting
from truestep.errors import ConfigError, InvalidRequestError

if TYPE_CHECKING:
    from aiohttp import ClientResponse

MAX_REDIRECTS = 5

_REDIRECTS = (301, 302, 303, 307, 308)
# Compression would let a few counted bytes stand for any number.
_HEADERS = {"Accept": "image/*, */*;q=0.5", "Accept-Encoding": "identity", "User-Agent": "truestep"}


def check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InvalidRequestError(f"the image file is larger than --max-image-bytes, which is {max_bytes}")


class Downloader:
    """An allowed domain is `host`, for any of its ports, or `host:port`. Subdomains are other hosts."""

    def __init__(self, allowed_domains: Sequence[str], max_bytes: int, timeout: float) -> None:
        self._allowed = {_parse_domain(domain) for domain in allowed_domains}
        self._max_bytes = max_bytes
        self._timeout = check_setting.number("--media-timeout", timeout, gt=0)

    def get(self, url: str) -> bytes:
        from truestep.net.http import NETWORK_ERRORS, explain  # the engine loads no HTTP client until here

        # A socket's timeout starts again with every byte, but a task can be cancelled wherever it waits.
        # Its loop gets a thread: the caller may be running a loop, and a name lookup cannot be cancelled.
        thread = ThreadPoolExecutor(1, thread_name_prefix="truestep-download")
        try:
            target = self._allowed_url(url, "the image URL")
            return thread.submit(asyncio.run, self._follow(target)).result(self._timeout)
        except InvalidRequestError:
            raise
        except TimeoutError:
            raise InvalidRequestError(
                f"the image did not arrive within --media-timeout, which is {self._timeout:g} s"
            ) from None
        except NETWORK_ERRORS as error:
            raise InvalidRequestError(f"the image could not be fetched: {explain(error)}") from None
        except ValueError as error:
            raise InvalidRequestError(f"the image URL is not valid: {error!s:.200}") from None
        finally:
            thread.shutdown(wait=False)

    async def _follow(self, url: URL) -> bytes:
        from truestep.net.http import open_session

        # The session takes no proxy or credentials from the environment: those are the operator's.
        async with asyncio.timeout(self._timeout), open_session(_HEADERS, reuse=False) as http:
            for _ in range(MAX_REDIRECTS + 1):
                async with http.get(url, allow_redirects=False, auto_decompress=False) as reply:
                    if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                        return await self._read(reply)
                url = self._allowed_url(
                    urljoin(str(url), reply.headers["Location"]), "the image URL's redirect"
                )
        raise InvalidRequestError(f"the image URL redirects more than {MAX_REDIRECTS} times")

    async def _read(self, reply: "ClientResponse") -> bytes:
        if reply.status != 200:
            raise InvalidRequestError(f"the image URL answered with HTTP status {reply.status}")
        if (encoding := reply.headers.get("Content-Encoding", "identity")).lower() not in ("", "identity"):
            raise InvalidRequestError(f"the image came with Content-Encoding {encoding!r:.50}, unasked")
        check_size(reply.content_length or 0, self._max_bytes)
        data = bytearray()
        async for chunk in reply.content.iter_any():
            data += chunk
            check_size(len(data), self._max_bytes)
        return bytes(data)

    def _allowed_url(self, text: str, what: str) -> URL:
        """The client is given this very object, so the host that is checked is the host that is called."""
        parts = urlsplit(text)
        if parts.scheme not in ("http", "https"):
            raise InvalidRequestError(f"{what} must be http or https, not {parts.scheme!r:.50}")
        # yarl would rewrite the escapes in a path or a query, which breaks a signed URL.
        path, query = (quote(part, safe=string.punctuation) for part in (parts.path, parts.query))
        authority = URL(text).raw_authority
        url = URL.build(scheme=parts.scheme, authority=authority, path=path, query_string=query, encoded=True)
        host, port = (url.raw_host or "").lower(), url.port
        if not port:
            raise InvalidRequestError(f"{what} has an invalid port")
        if self._allowed.isdisjoint([(host, None), (host, port)]):
            raise InvalidRequestError(
                f"{what} points to {host!r:.100} (port {port}), which is not in --allowed-media-domains"
            )
        return url


def _parse_domain(domain: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?", domain.strip().lower())
    if not match:
        raise ConfigError(
            f"--allowed-media-domains takes exact ASCII hosts, as host or host:port, not {domain!r}"
        )
    return match[1].strip("[]"), int(match[2]) if match[2] else None
