"""One encoder worker, as a server sees it: whether it is live, and the requests that it holds."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import httpx

from truestep.errors import InvalidRequestError
from truestep.scores import Floats
from truestep.vision import wire
from truestep.vision.protocol import Encoding, TowerAdapter

log = logging.getLogger(__name__)

PROBE_INTERVAL = 0.5
LONGEST_PROBE_INTERVAL = 4.0  # for a worker that stays down
PROBE_TIMEOUT = 2.0
# A busy worker still answers probes. One silence may be a stall of our own process, so it takes two.
SILENCES = 2
# Other adapters can push ours out between its upload and its use.
UPLOADS = 3


class WorkerError(Exception):
    """This worker did not encode the image. Another may."""


class Link:
    """Changed only on the event loop's thread."""

    def __init__(
        self, url: str, http: httpx.AsyncClient, wanted: wire.Identity, changed: Callable[[], None]
    ) -> None:
        self.url = url
        self.wanted = wanted
        self.misconfigured = False  # it answers, but not as a worker that accepts our key
        self.capacity = 0
        self._found: wire.Identity | str = "it has not been probed"  # who it is, or why it is down
        self._http = http
        self._changed = changed
        self._deadlines: set[asyncio.Timeout] = set()  # one for each image that it holds
        self._wake = asyncio.Event()
        self._uploading = asyncio.Lock()
        self._last_upload = ("", 0.0)  # a digest, and when it arrived

    @property
    def load(self) -> int:
        return len(self._deadlines)

    def problem(self, weights: str | None) -> str | None:
        """Why it cannot encode for these weights, or with None for any."""
        found = self._found
        if isinstance(found, str):
            return found
        return found.difference(replace(self.wanted, weights=weights or found.weights))

    def expect(self, weights: str) -> None:
        if weights != self.wanted.weights:
            self.wanted = replace(self.wanted, weights=weights)
            self._wake.set()

    async def encode(self, encoding: Encoding, timeout: float) -> Floats:
        """It counts as load from the call on, before anything is awaited."""
        deadline = asyncio.timeout(timeout)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                self._wake.set()
                return await self._exchange(encoding)
        except TimeoutError:
            late = f"it took over {timeout:g} s (--encoder-timeout)"
            raise WorkerError(self.problem(None) or late) from None
        except httpx.HTTPError as error:
            self._learn(cause := _broken(error))
            raise WorkerError(cause) from None
        finally:
            self._deadlines.discard(deadline)
            self._changed()

    async def watch(self) -> None:
        """Probe it while it holds images or cannot be used. An idle, live worker is left alone."""
        interval = PROBE_INTERVAL
        while True:
            while not self._needs_watching():
                self._wake.clear()
                await self._wake.wait()
            await asyncio.sleep(PROBE_INTERVAL if self.load else interval)
            if self._needs_watching():
                await self.probe()
            unusable = self.problem(self.wanted.weights)
            interval = min(2 * interval, LONGEST_PROBE_INTERVAL) if unusable else PROBE_INTERVAL

    async def probe(self) -> None:
        try:
            reply = await self._ask_identity()
        except httpx.HTTPError as error:
            # Its images stay: a dead worker breaks their connections, and a draining one finishes them.
            self._learn(_broken(error))
            return
        if reply is None:
            self._learn(f"it did not answer a probe for {SILENCES * PROBE_TIMEOUT:g} s")
        else:
            self._read_greeting(reply)
        if reply is None or reply.status_code == 503:  # it will never finish what it holds
            for deadline in self._deadlines:
                if not deadline.expired():
                    deadline.reschedule(asyncio.get_running_loop().time())

    async def _ask_identity(self) -> httpx.Response | None:
        for _ in range(SILENCES):
            with suppress(TimeoutError):
                async with asyncio.timeout(PROBE_TIMEOUT):
                    return await self._http.get(f"{self.url}/identity")
        return None

    def _needs_watching(self) -> bool:
        return bool(self.load or self.problem(self.wanted.weights))

    def _read_greeting(self, reply: httpx.Response) -> None:
        self.misconfigured = reply.status_code < 500 and reply.status_code != 429
        found: wire.Identity | str = "it is not a truestep encoder"
        if reply.status_code == 401:
            found = "it refuses our key (--encoder-api-key)"
        elif not self.misconfigured:
            found = _refusal(reply)
        elif reply.status_code == 200:
            with suppress(InvalidRequestError):
                greeting = wire.from_json(wire.Greeting, reply.content)
                # One batch runs while the next arrives. The rest wait here, for whichever worker is free.
                found, self.capacity = greeting.identity, 2 * max(greeting.max_batch, 1)
                self.misconfigured = found != self.wanted
        self._learn(found)

    def _learn(self, found: wire.Identity | str) -> None:
        before, self._found = self.problem(self.wanted.weights), found
        if (problem := self.problem(self.wanted.weights)) and not before:
            log.warning("The encoder at %s is set aside: %s", self.url, problem)
        elif before and not problem:
            log.info("The encoder at %s is live", self.url)
        self._wake.set()
        self._changed()

    async def _exchange(self, encoding: Encoding) -> Floats:
        image, adapter = encoding.image, encoding.adapter
        identity = {wire.IDENTITY_HEADER: wire.to_json(replace(self.wanted, weights=encoding.weights))}
        job = wire.Job(image.key, dict(image.options), adapter.digest if adapter else None)
        headers = identity | {wire.JOB_HEADER: wire.to_json(job)}
        for uploads_left in reversed(range(UPLOADS + 1)):
            asked = time.monotonic()
            reply = await self._http.post(f"{self.url}/encode", content=image.data, headers=headers)
            if not (reply.status_code == wire.UNKNOWN_ADAPTER and adapter and uploads_left):
                break
            await self._upload(adapter, identity, asked)
        await self._check(reply)
        try:
            return wire.unpack_embeddings(reply.content, encoding.shape)
        except InvalidRequestError as error:
            raise WorkerError(f"its reply is wrong: {error}") from None

    async def _upload(self, adapter: TowerAdapter, headers: dict[str, str], asked: float) -> None:
        async with self._uploading:
            digest, arrived = self._last_upload
            if digest == adapter.digest and arrived > asked:
                return  # another image sent it while this one was being refused
            body = await asyncio.to_thread(wire.pack_adapter, adapter.changes)
            url = f"{self.url}/adapters/{adapter.digest}"
            await self._check(await self._http.put(url, content=body, headers=headers))
            self._last_upload = (adapter.digest, time.monotonic())

    async def _check(self, reply: httpx.Response) -> None:
        if reply.is_success:
            return
        if reply.status_code in (400, 413):
            raise InvalidRequestError(f"the encoder refused the request: {_message(reply)}")
        # A 429 or a 500 may concern one image only. These say that the worker is not what it was.
        if reply.status_code not in (429, 500, wire.UNKNOWN_ADAPTER):
            await self.probe()
        raise WorkerError(_refusal(reply))


def _broken(error: httpx.HTTPError) -> str:
    if isinstance(error, httpx.ConnectError):
        return f"it cannot be reached ({error})"
    return f"the connection broke ({str(error) or type(error).__name__})"


def _refusal(reply: httpx.Response) -> str:
    return f"it answered {reply.status_code}: {_message(reply)}"


def _message(reply: httpx.Response) -> str:
    try:
        return str(reply.json()["error"]["message"])[:500]
    except (ValueError, LookupError, TypeError):  # from a proxy, perhaps
        return reply.reason_phrase
