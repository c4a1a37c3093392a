"""Clients that never finish a request are cut off, and hold little meanwhile."""

import asyncio
import resource
import socket
import threading
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Route

from tests.fleet.virtual import VirtualLoop
from tests.support.server import eventually
from truestep.errors import OverloadedError
from truestep.server import uploads
from truestep.server.draining import DrainingServer
from truestep.server.listener import reserve
from truestep.server.middleware import standard_middleware
from truestep.server.settings import HttpSettings
from truestep.server.uploads import FollowClient

HALF_A_BODY = b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\nhalf"
FOR_EVER = 3600


@contextmanager
def running(**options):
    """Servers, gateways and encoder workers share these layers, so no model is needed."""
    settings = HttpSettings(port=0, **options)
    routes = [Route("/", lambda request: Response("fine"), methods=["GET", "POST"])]
    app = Starlette(routes=routes, middleware=standard_middleware(settings))
    server = DrainingServer(app, lambda: None, settings, reserve(settings.host, 0))
    server.thread = threading.Thread(target=server.serve_until_stopped, daemon=True)
    server.thread.start()
    assert server.ready.wait(60)
    try:
        yield server
    finally:
        server.stop()
        server.thread.join(60)


def connect(server, sent=b""):
    connection = socket.create_connection(server.listener.getsockname(), timeout=60)
    connection.sendall(sent)
    return connection


@pytest.mark.parametrize(
    "sent", [b"", b"POST / HTTP/1.1\r\nHo", HALF_A_BODY], ids=["nothing", "head", "body"]
)
def test_a_stalled_request_is_timed_out_and_logged(sent, caplog):
    caplog.set_level("INFO")
    with running(read_timeout=0.05) as server, connect(server, sent) as connection:
        # On a loaded machine, the time may run out before the head has been sent.
        with suppress(ConnectionResetError):
            assert connection.makefile("rb").read()[:12] in (b"", b"HTTP/1.1 408")
        eventually(lambda: "--read-timeout" in caplog.text or "error=request_timeout" in caplog.text)


def test_endless_headers_are_refused(caplog):
    with running() as server:
        with pytest.raises(ConnectionError):
            connect(server, b"GET / HTTP/1.1\r\nX: " + b"x" * (40 << 20))
        assert "headers are over" in caplog.text
        assert httpx.get(server.url, headers={"X": "x" * 60_000}, trust_env=False).text == "fine"


def test_idle_connections_give_way_when_descriptors_run_short(monkeypatch, caplog):
    with running(read_timeout=FOR_EVER, drain_seconds=0) as server, ExitStack() as idle:
        monkeypatch.setattr(resource, "getrlimit", lambda _: (40, 40))
        first, *_ = [idle.enter_context(connect(server, sent)) for sent in [b"", HALF_A_BODY] * 30]
        assert httpx.get(server.url, trust_env=False).text == "fine" and first.recv(1) == b""
        eventually(lambda: len(server.server_state.connections) <= 21)
        assert "ulimit -n" in caplog.text


def test_a_second_stop_does_not_wait_for_a_stalled_upload():
    with running(read_timeout=FOR_EVER, drain_seconds=FOR_EVER) as server, connect(server, HALF_A_BODY):
        eventually(lambda: server.server_state.tasks)
        server.stop()
        server.stop()
        eventually(lambda: not server.thread.is_alive())


def test_only_four_large_bodies_are_read_at_once():
    async def run():
        megabytes, served, go_on = [0] * 6, [], asyncio.Event()

        async def app(scope, receive, send):
            served.append(scope)

        async def upload(index):
            async def receive():
                if megabytes[index] == 10:
                    await go_on.wait()
                if megabytes[index] == 11:
                    await asyncio.Event().wait()  # it stays connected
                megabytes[index] += 1
                return {"type": "http.request", "body": bytes(1 << 20), "more_body": megabytes[index] < 11}

            await layer({"type": "http", "headers": []}, receive, None)

        layer = FollowClient(app, 32 << 20, FOR_EVER)
        uploads = asyncio.gather(*map(upload, range(6)))
        await asyncio.sleep(0)
        assert megabytes == [10] * 4 + [2] * 2
        go_on.set()
        await uploads
        assert len(served) == 6

    asyncio.run(run())


def upload(layer, pieces, stalls):
    """A task that sends pieces of these sizes, and gives when it ended, and how."""
    left = list(pieces)

    async def receive():
        if not left:
            await asyncio.Event().wait()
        return {"type": "http.request", "body": bytes(left.pop(0)), "more_body": bool(left) or stalls}

    async def run():
        [outcome] = await asyncio.gather(
            layer({"type": "http", "headers": []}, receive, None), return_exceptions=True
        )
        return round(asyncio.get_running_loop().time()), outcome

    return asyncio.ensure_future(run())


async def nothing(scope, receive, send):
    pass


def test_stalled_uploads_give_their_turns_to_a_good_one():
    async def run():
        layer = FollowClient(nothing, 32 << 20, 30)
        stalled = [upload(layer, [2 << 20], stalls=True) for _ in range(16)]
        seconds, outcome = await upload(layer, [2 << 20] * 3, stalls=False)
        assert outcome is None and seconds < 30
        assert all(isinstance(error, HTTPException) for _, error in await asyncio.gather(*stalled))

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(run())


def test_unfinished_bodies_hold_bounded_memory_and_no_small_request_waits(monkeypatch):
    monkeypatch.setattr(uploads, "_OTHER_UPLOADS_BYTES", 4 << 20)

    async def run():
        layer = FollowClient(nothing, 32 << 20, 30)
        stalled = [upload(layer, [1 << 20], stalls=True) for _ in range(10)]
        assert await upload(layer, [100, 100], stalls=False) == (0, None)
        ends = [(seconds, type(error)) for seconds, error in await asyncio.gather(*stalled)]
        assert ends == [(30, HTTPException)] * 4 + [(0, OverloadedError)] * 6
        assert await upload(layer, [1 << 20] * 2, stalls=False) == (30, None)

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(run())
