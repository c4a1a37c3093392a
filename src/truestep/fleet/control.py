"""What `Client` sends to every one of its servers: health checks, updates, pausing and sleeping."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from aiohttp import ClientSession

from truestep.errors import CheckpointError, FleetUnavailableError, InvalidRequestError
from truestep.net.http import NETWORK_ERRORS, explain, open_session
from truestep.net.replies import HttpReply, Json, PeerError

Upload = Sequence[memoryview]  # a body that is not JSON


class Control:
    def __init__(self, keys: Mapping[str, str | None], timeout: float, probe_timeout: float) -> None:
        self._keys, self._timeout, self._probe_timeout = keys, timeout, probe_timeout

    async def health(self) -> dict[str, Json]:
        reports = {}
        for url, got in (await self._ask_all("GET", "/health", self._probe_timeout)).items():
            report = got.json() if isinstance(got, HttpReply) else None
            if isinstance(got, HttpReply) and got.status == 200:
                reports[url] = {"ok": True, **(report if isinstance(report, dict) else {})}
            elif isinstance(report, dict) and "ok" in report:
                reports[url] = report
            else:
                reports[url] = {"ok": False, "problem": str(got)}
        return reports

    async def post(
        self, path: str, query: Mapping[str, Any], body: Json | None = None, chunks: Upload | None = None
    ) -> Json:
        """The first server's reply, if all took it. A server that fails is never passed over in silence."""
        given = {name: value for name, value in query.items() if value is not None}
        fields = None if body is None else {name: x for name, x in body.items() if x is not None}
        outcomes = await self._ask_all("POST", path, self._timeout, chunks, params=given, json=fields)
        replies = [got for got in outcomes.values() if isinstance(got, HttpReply)]
        causes = {url: str(got) for url, got in outcomes.items() if _failed(got)}
        if not causes:
            reply = replies[0].json()
            return reply if isinstance(reply, dict) else {}
        if len(replies) == len(outcomes) and all(400 <= x.status < 429 for x in replies):
            error = replies[0].error
            if error.get("code") == "invalid_checkpoint":
                raise CheckpointError(error["message"])
            raise InvalidRequestError(error["message"], error.get("param"))
        raise FleetUnavailableError(f"{len(causes)} of {len(outcomes)} servers did not take {path}", causes)

    async def _ask_all(
        self, method: str, path: str, seconds: float, chunks: Upload | None = None, **options: Any
    ) -> dict[str, HttpReply | PeerError]:
        async def ask(http: ClientSession, url: str, key: str | None) -> HttpReply | PeerError:
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            data = None
            if chunks is not None:  # with a length, each chunk is sent as it is, without a copy
                data, headers["Content-Length"] = _one_by_one(chunks), str(sum(map(len, chunks)))
            try:
                async with (
                    asyncio.timeout(seconds),
                    http.request(
                        method, url + path, headers=headers, data=data, allow_redirects=False, **options
                    ) as response,
                ):
                    return HttpReply(response.status, response.content_type, await response.read())
            except TimeoutError:
                return PeerError(f"it did not answer within {seconds:g} s")
            except NETWORK_ERRORS as error:
                return explain(error)

        async with open_session(reuse=False) as http:
            outcomes = await asyncio.gather(*(ask(http, url, key) for url, key in self._keys.items()))
        return dict(zip(self._keys, outcomes, strict=True))


def _failed(outcome: HttpReply | PeerError) -> bool:
    return isinstance(outcome, PeerError) or outcome.status != 200


async def _one_by_one(chunks: Upload) -> AsyncIterator[memoryview]:
    for chunk in chunks:
        yield chunk
