"""A server or a gateway, over HTTP."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from truestep.addresses import base_url
from truestep.errors import ConfigError
from truestep.terminal import excerpt
from truestep.tools.offline.endpoint import Reply, UnavailableError

# A reply may take hours to compute, so only connecting has a limit.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30)


class RemoteEndpoint:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.name = base_url(url, "--url")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            if not api_key.isprintable():
                raise ConfigError("--api-key has a line break or another control character in it")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._session: aiohttp.ClientSession | None = None

    @asynccontextmanager
    async def request(self, path: str, body: bytes | None = None) -> AsyncIterator[Reply]:
        if self._session is None:
            connector = aiohttp.TCPConnector(limit=0)
            self._session = aiohttp.ClientSession(
                connector=connector, headers=self._headers, timeout=_TIMEOUT
            )
        method = "GET" if body is None else "POST"
        try:
            async with self._session.request(
                method, self.name + path, data=body, allow_redirects=False
            ) as reply:
                yield Reply(reply.status, reply.headers, reply.content.iter_any())
        except aiohttp.ClientConnectorCertificateError as error:
            raise ConfigError(
                f"the certificate of {self.name} is not trusted ({error.certificate_error}): "
                "for a private authority, set SSL_CERT_FILE"
            ) from None
        except (aiohttp.ClientError, ConnectionError, TimeoutError) as error:
            raise UnavailableError(excerpt(str(error)) or "the connection failed") from None

    async def disconnect(self) -> None:
        if self._session is not None:
            session, self._session = self._session, None
            await session.close()
