"""Passing a gateway's requests on to the fleet, and the replies back, in each dialect's own framing."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from truestep.declarations import parse_size
from truestep.errors import UnknownResponseError
from truestep.fleet.failover import Answer, Fleet
from truestep.fleet.replica import Replica
from truestep.fleet.requests import RoutedRequest
from truestep.fleet.settings import GatewaySettings
from truestep.net.peers import Attempt
from truestep.net.replies import HttpReply, Json, PeerError
from truestep.server.bodies import LARGE_BODY, read_object
from truestep.server.catalog import served_name
from truestep.server.conversations import Conversations
from truestep.server.errors import CODE_HEADER, dialect_of, explain, stream_error
from truestep.server.middleware import IGNORED_HEADER, WARNING_HEADER

_RESPONSE_ID = re.compile(r"[\w-]{1,128}", re.ASCII)


class Relay:
    """Nothing is sent to the caller before a replica has answered, so that a failure has its own status.

    The gateway stores Responses' conversations itself, so that they outlive their replicas. One that it
    does not have, because another gateway began it, is looked for in the replicas' own stores.
    """

    def __init__(self, fleet: Fleet, settings: GatewaySettings) -> None:
        self._fleet = fleet
        self._settings = settings
        self._conversations = Conversations(parse_size(settings.response_store_size))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"]
        body, history = await json_body(request, self._settings), None
        if path == "/v1/responses":
            history = await asyncio.to_thread(self._add_history, body)
        elif path.startswith("/api/"):
            self._read_ollama_name(body)
        headers = {"x-request-id": scope["request_id"]}
        if (agent := request.headers.get("user-agent", "")) and agent.isprintable():
            headers["user-agent"] = agent
        read = partial(RoutedRequest, path, body, request.query_params.get("model"), headers)
        routed = await asyncio.to_thread(read) if len(await request.body()) > LARGE_BODY else read()
        async with aclosing(self._fleet.answer(routed)) as answer:
            first = await anext(answer)
            scope["visit"].notes["model"] = routed.served_name
            if isinstance(first, HttpReply):
                await anext(answer, None)
                if history is not None and first.status == 200:
                    self._store(history, first.json())
                await whole_response(first)(scope, receive, send)
            else:
                await self._stream(routed, history, first, answer, send)

    async def stored_response(self, request: Request) -> Response:
        """GET or DELETE. A deletion goes to every replica too, since the one that answered has a copy."""
        response_id, ours = request.path_params["response_id"], None
        with suppress(UnknownResponseError):
            ours = self._conversations.get(response_id)
            if request.method != "DELETE":
                return JSONResponse(ours, headers={"Cache-Control": "no-store"})
            self._conversations.delete(response_id)
        replicas = self._fleet.registry.usable if _RESPONSE_ID.fullmatch(response_id) else []
        method = "DELETE" if request.method == "DELETE" else "GET"
        replies = await asyncio.gather(*(self._ask_store(each, method, response_id) for each in replicas))
        if ours:
            return JSONResponse({"id": response_id, "object": "response", "deleted": True})
        if theirs := next(filter(None, replies), None):
            return whole_response(theirs)
        raise UnknownResponseError(f"no response {response_id!r:.80} is stored")

    async def _ask_store(self, replica: Replica, method: str, response_id: str) -> HttpReply | None:
        with suppress(PeerError), Attempt(replica, self._fleet.config.probe_timeout) as attempt:
            await attempt.send(f"/v1/responses/{response_id}", None if method == "GET" else b"", {}, method)
            if (reply := await attempt.whole_reply()).status == 200:
                return reply
        return None

    async def _stream(
        self, request: RoutedRequest, history: list[Any] | None, first: list[Json], rest: Answer, send: Send
    ) -> None:
        path, enveloped = request.path, request.route.stream == "envelopes"
        # A caller that resumes streams itself, such as another gateway, needs the envelopes whole.
        unwraps = enveloped and request.body.get("resume") is None

        async def write(events: list[Json]) -> None:
            if history is not None:
                self._store(history, events[-1].get("response"))
            data = "".join([event["send"] for event in events]).encode() if unwraps else _as_sse(events)
            await send({"type": "http.response.body", "body": data, "more_body": True})

        media_type = dialect_of(path).stream_type if unwraps else "text/event-stream"
        if media_type.startswith("text/"):
            media_type += "; charset=utf-8"
        headers = {"content-type": media_type, **_relayed(request.reply_headers)}
        raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        await write(first)
        try:
            async for events in rest:
                assert isinstance(events, list)
                await write(events)
        except Exception as error:  # clients would take a stream that just ends for a finished one
            event: Json = dict(explain(error).body())
            await write([event | {"send": stream_error(error, path).decode()} if enveloped else event])
        await send({"type": "http.response.body", "body": b"" if enveloped else b"data: [DONE]\n\n"})

    def _add_history(self, body: Json) -> list[Any] | None:
        """Put the whole conversation in `input`, and return it. None if it is not stored here."""
        previous_id = None if body.get("includes_history") else body.get("previous_response_id")
        try:
            items = self._conversations.expand(body.get("input"), previous_id)
        except UnknownResponseError:
            return None
        body["input"] = items
        if previous_id is not None:
            body["includes_history"] = True
        return items

    def _store(self, history: list[Any], response: Any) -> None:
        match response:
            case {"id": str(), "output": list()}:
                self._conversations.put(history, response)

    def _read_ollama_name(self, body: Json) -> None:
        name, catalog = body.get("model") or body.pop("name", None), self._fleet.registry.catalog
        if isinstance(name, str) and name not in catalog.aliases and not catalog.candidates([name]):
            name = served_name(name)
        body["model"] = name or None


async def json_body(request: Request, settings: GatewaySettings) -> Json:
    """Within the limits that a server has. An empty body is an empty object."""
    return await read_object(request, settings) if await request.body() else {}


def whole_response(reply: HttpReply) -> Response:
    # A replica's page must not run as one of ours.
    kind = "application/json" if reply.content_type == "application/json" else "text/plain"
    return Response(reply.body, reply.status, _relayed(reply.headers), kind)


def _relayed(headers: Mapping[str, str]) -> dict[str, str]:
    kept = {name: headers[name] for name in (CODE_HEADER, IGNORED_HEADER, WARNING_HEADER) if name in headers}
    return {"cache-control": "no-store"} | {name: value for name, value in kept.items() if value.isascii()}


def _as_sse(events: list[Json]) -> bytes:
    return b"".join([b"data: %s\n\n" % to_json(event) for event in events])
