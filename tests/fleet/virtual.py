"""An event loop whose time passes at once, and aiohttp's client over a network that a test controls."""

import asyncio
import errno
import json
from types import SimpleNamespace

import aiohttp


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._selector = SimpleNamespace(select=self._skip)

    def time(self):
        return self._now

    def _skip(self, seconds):
        assert seconds is not None, "everything is waiting, for ever"
        self._now += seconds
        return ()

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def refused():
    return aiohttp.ClientConnectorError(None, OSError(errno.ECONNREFUSED, "refused"))


class Connection:
    """The server writes to it, and the client reads it as aiohttp's response."""

    def __init__(self):
        self.content = self
        self.headers = {"Content-Length": "0"}
        self.status = self.content_type = self._error = None
        self._pieces = []
        self._ended = False
        self._news = asyncio.Event()

    def write(self, value, status=200, last=True):
        self.status = status
        if last and self.content_type is None:
            self.content_type, data = "application/json", json.dumps(value)
        else:
            self.content_type, data = "text/event-stream", f"data: {json.dumps(value)}\n\n"
        if not self._error:
            self._pieces.append(data.encode())
            self._ended = last
        self._news.set()

    def hang_up(self):
        if not self._ended:
            self.set_exception(aiohttp.ServerDisconnectedError())

    def set_exception(self, error):
        self._error = error
        self._news.set()

    def is_eof(self):
        return self._ended

    def release(self):
        pass

    async def opened(self):
        while not (self._pieces or self._ended):
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        return self

    async def readany(self):
        await self.opened()
        return self._pieces.pop(0) if self._pieces else b""

    read = readany

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass


class Session:
    """`connect(url, body, headers)` gives a `Connection`."""

    def __init__(self, connect):
        self._connect = connect

    async def get(self, url, headers, **_):
        return await self._connect(url, None, headers).opened()

    async def request(self, method, url, data, headers, **_):
        return await self._connect(url, data, headers).opened()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass
