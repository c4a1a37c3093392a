"""Fetches images from the hosts that the operator lists, within a size and a deadline."""

from __future__ import annotations

import asyncio
import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import cached_property
from typing import TYPE_CHECKING

from truestep.errors import ConfigError, InvalidRequestError

if TYPE_CHECKING:
    from ssl import SSLContext

    import httpx

MAX_REDIRECTS = 5

_PORTS = {"http": 80, "https": 443}
# Compression would let a few counted bytes stand for any number.
_HEADERS = {"Accept": "image/*, */*;q=0.5", "Accept-Encoding": "identity", "User-Agent": "truestep"}


def check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InvalidRequestError(f"the image file is larger than --max-image-bytes, which is {max_bytes}")


class Downloader:
    """An allowed domain is `host`, for any of its ports, or `host:port`. Subdomains are other hosts."""

    def __init__(self, allowed_domains: Sequence[str], max_bytes: int, timeout: float) -> None:
        if not 0 < timeout < math.inf:
            raise ConfigError(f"--media-timeout must be a number of seconds above 0, not {timeout}")
        self._allowed = {_parse_domain(domain) for domain in allowed_domains}
        self._max_bytes = max_bytes
        self._timeout = timeout

    def get(self, url: str) -> bytes:
        import httpx

        # A socket's timeout starts again with every byte, but a task can be cancelled wherever it waits.
        # Its loop gets a thread: the caller may be running a loop, and a name lookup cannot be cancelled.
        thread = ThreadPoolExecutor(1, thread_name_prefix="truestep-download")
        try:
            self._check(httpx.URL(url), "the image URL")
            return thread.submit(asyncio.run, self._follow(url)).result(self._timeout)
        except InvalidRequestError:
            raise
        except TimeoutError:
            raise InvalidRequestError(
                f"the image did not arrive within --media-timeout, which is {self._timeout:g} s"
            ) from None
        except (httpx.InvalidURL, ValueError) as error:
            raise InvalidRequestError(f"the image URL is not valid: {error!s:.200}") from None
        except (httpx.HTTPError, OSError) as error:
            cause = str(error) or type(error).__name__
            raise InvalidRequestError(f"the image could not be fetched: {cause:.200}") from None
        finally:
            thread.shutdown(wait=False)

    async def _follow(self, url: str) -> bytes:
        import httpx

        # The environment's proxies and credentials are the operator's, not the client's.
        client = httpx.AsyncClient(headers=_HEADERS, timeout=None, trust_env=False, verify=self._tls)
        async with asyncio.timeout(self._timeout), client:
            request = client.build_request("GET", url)
            for _ in range(MAX_REDIRECTS + 1):
                async with aclosing(await client.send(request, stream=True, follow_redirects=False)) as reply:
                    if reply.next_request is None:
                        return await self._read(reply)
                    request = reply.next_request
                self._check(request.url, "the image URL's redirect")
        raise InvalidRequestError(f"the image URL redirects more than {MAX_REDIRECTS} times")

    async def _read(self, reply: httpx.Response) -> bytes:
        if reply.status_code != 200:
            raise InvalidRequestError(f"the image URL answered with HTTP status {reply.status_code}")
        if (encoding := reply.headers.get("Content-Encoding", "identity")).lower() not in ("", "identity"):
            raise InvalidRequestError(f"the image came with Content-Encoding {encoding!r:.50}, unasked")
        if (length := reply.headers.get("Content-Length", "")).isdecimal():
            check_size(int(length), self._max_bytes)
        data = bytearray()
        async for chunk in reply.aiter_raw():
            data += chunk
            check_size(len(data), self._max_bytes)
        return bytes(data)

    def _check(self, url: httpx.URL, what: str) -> None:
        """Takes the URL as httpx parsed it, so the host that is checked is the host that is called."""
        if url.scheme not in _PORTS:
            raise InvalidRequestError(f"{what} must be http or https, not {url.scheme!r:.50}")
        host, port = url.raw_host.decode().lower(), _PORTS[url.scheme] if url.port is None else url.port
        if not 0 < port < 65536:
            raise InvalidRequestError(f"{what} has an invalid port")
        if self._allowed.isdisjoint([(host, None), (host, port)]):
            raise InvalidRequestError(
                f"{what} points to {host!r:.100} (port {port}), which is not in --allowed-media-domains"
            )

    @cached_property
    def _tls(self) -> SSLContext:
        """Loading the certificates takes longer than most downloads."""
        import httpx

        return httpx.create_ssl_context()


def _parse_domain(domain: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?", domain.strip().lower())
    if not match:
        raise ConfigError(
            f"--allowed-media-domains takes exact ASCII hosts, as host or host:port, not {domain!r}"
        )
    return match[1].strip("[]"), int(match[2]) if match[2] else None
