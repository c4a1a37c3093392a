"""Backends that do as they are told, and a gateway, all in this process."""

import asyncio
import json
import random
import threading
import time
from contextlib import contextmanager
from functools import cache

from aiohttp import web

from tests.support.server import Api
from truestep.fleet.gateway import GatewayServer
from truestep.fleet.settings import GatewaySettings
from truestep.server.listener import reserve

TOKENS = 6


@cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def start(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop())


def run(coroutine):
    return start(coroutine).result(120)


def event(chunk):
    return b"data: %s\n\n" % json.dumps(chunk).encode()


def words(seed, index=0):
    """What a stand-in answers."""
    return [f" w{token}" for token in random.Random(f"{seed}/{index}").choices(range(1000), k=TOKENS)]


class StandIn:
    """Answers like the first release of truestep, or with `native=False` like any other server.

    Each request takes the next of `faults`: a status, a ready reply, or how to fail and after what event.
    """

    def __init__(self, model="m", native=True, fingerprint="fp", key=None, task=None):
        self.task = task  # the first release lists none
        self.model, self.native, self.fingerprint, self.key = model, native, fingerprint, key
        self.faults, self.requests = [], []
        self.delay = 0.0
        self.frozen = self.paused = False  # it answers nothing; it answers only probes
        self.healthy = self.takes_updates = True
        self.port = self.running = self.probes = 0
        self.start()

    def start(self):
        """Also after `stop`, on the same port and with nothing remembered."""
        self.versions = {None: ("v0", None)}  # of the weights and each adapter, and when they came
        run(self._start())

    def stop(self):
        run(self._runner.cleanup())

    def drain(self):
        """Its running requests go on."""
        run(self._site.stop())
        self.healthy = False

    async def _start(self):
        app = web.Application(client_max_size=1 << 30)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        self._site = web.TCPSite(self._runner, "127.0.0.1", self.port)
        await self._site.start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"

    async def _handle(self, request):
        while self.frozen:
            await asyncio.sleep(0.02)
        self.probes += request.path == "/v1/models"
        if request.path == "/health" or (request.path == "/v1/models" and self.native and not self.healthy):
            return web.json_response({}, status=200 if self.healthy else 503)
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": {"message": "wrong key"}}, status=401)
        if request.path == "/v1/models":
            return web.json_response({"data": list(map(self._card, self.versions))})
        if request.path == "/metrics":
            return web.Response(
                text=f'# HELP t_total T.\n# TYPE t_total counter\nt_total{{a="b}}"}} {self.port}\n'
            )
        body = await request.json() if request.body_exists else {}
        self.requests.append(body)
        self.path, self.headers = request.path, request.headers
        self.running += 1
        try:
            return await self._answer(request, body, self.faults.pop(0) if self.faults else None)
        finally:
            self.running -= 1

    def _card(self, adapter):
        card = {"id": adapter or self.model, "parent": adapter and self.model, "created": time.time()}
        if not self.native:
            return card
        version, updated = self.versions[adapter]
        if self.task:
            card["task"] = self.task
        return card | {
            "owned_by": "truestep",
            "weights_id": self.versions[None][0],
            "adapter_version": adapter and version,
            "updated": updated,
            "system_fingerprint": self.fingerprint,
        }

    async def _answer(self, request, body, fault):
        if isinstance(fault, int):
            error = {"message": f"told to say {fault}", "type": "told", "param": None, "code": None}
            return web.json_response({"error": error}, status=fault)
        if isinstance(fault, web.Response):
            return fault
        if fault in ("crash", "hang up"):
            if fault == "crash":
                await self._site.stop()
            request.transport.close()
            return web.Response()
        if "lora_name" in body or "model_path" in body:
            return self._update(body) if self.takes_updates else web.Response(status=500)
        if body.get("stream"):
            return await self._stream(request, body, *fault or (None, None))
        if fault:
            reply = web.StreamResponse(headers={"Content-Length": "100"})
            await reply.prepare(request)
            await reply.write(b'{"choices": [')
            request.transport.close()
            return reply
        await self._think()
        usage = {"prompt_tokens": 1, "completion_tokens": TOKENS}
        return web.json_response({"choices": [{"text": "".join(words(0))}], "usage": usage, "by": self.url})

    async def _think(self):
        await asyncio.sleep(self.delay)
        while self.paused or self.frozen:
            await asyncio.sleep(0.02)

    def _update(self, body):
        name, version = body.get("lora_name"), body.get("lora_path") or body.get("model_path")
        if version:
            self.versions[name] = version, time.time()
        else:
            del self.versions[name]
        if not self.native:
            return web.Response(text="Success")
        return web.json_response({"success": True, "adapter_version" if name else "weights_id": version})

    async def _stream(self, request, body, how, after):
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)
        for count, data in enumerate([*map(event, self._chunks(body)), b"data: [DONE]\n\n"]):
            if count == after and how in ("freeze", "pause"):
                self.frozen, self.paused = how == "freeze", how == "pause"
            elif count == after:
                error = event({"error": {"message": "it is over", "code": how}}) + b"data: [DONE]\n\n"
                await reply.write(
                    {"die": b"", "end": b"", "cut": data[:11], "garble": b"data: {\n\n"}.get(how, error)
                )
                if how in ("die", "cut"):
                    await asyncio.sleep(0.05)  # what was sent arrives first
                    request.transport.close()
                return reply
            await self._think()
            await reply.write(data)
        return reply

    def _chunks(self, body):
        resume = body.get("resume")
        assert self.native or resume is None
        seed = body.get("seed", (resume or {}).get("seed", 0))
        done = {choice["index"]: choice for choice in (resume or {}).get("choices", [])}
        head = {"id": f"id{random.random()}", "created": time.time(), "system_fingerprint": self.fingerprint}
        for at in range(TOKENS):
            for index in range(body.get("n", 1)):
                if at < len(done.get(index, {}).get("output_ids", [])):
                    continue
                text = words(seed, index)
                choice = {
                    "index": index,
                    "text": text[at],
                    "finish_reason": "length" if at == TOKENS - 1 else None,
                }
                if resume is not None:
                    choice["progress"] = {"token_ids": [at], "characters": len("".join(text[: at + 1]))}
                yield head | {"choices": [choice]}
        if body.get("stream_options"):
            yield head | {"choices": [], "usage": {"completion_tokens": TOKENS}}


class Gateway(Api):
    def __init__(self, server):
        super().__init__(server.url, server.settings.api_key)
        self.server = server
        self.port = server.listener.getsockname()[1]

    def replicas(self):
        return {replica["url"]: replica for replica in self.http.get("/health").json()["replicas"]}

    def state(self, backend):
        return self.replicas().get(backend.url, {}).get("state")

    def served_by(self, prompt="Hi", **body):
        return self.complete(prompt, **body)["by"]


@contextmanager
def gateway_for(*backends, more_routes=(), **options):
    """It listens on loopback, whatever `host` it is told that it has."""
    settings = GatewaySettings(
        **{"backend": [b.url for b in backends], "port": 0, "drain_seconds": 0} | options
    )
    server = GatewayServer(
        settings.fleet_config(), settings, reserve("127.0.0.1", settings.port), more_routes
    )
    thread = threading.Thread(target=server.serve_until_stopped, daemon=True)
    thread.start()
    gateway = Gateway(server)
    try:
        assert server.ready.wait(60)
        yield gateway
    finally:
        gateway.close()
        server.stop()
        thread.join(60)


def text_of(chunks, index=0):
    return "".join(c["text"] for chunk in chunks for c in chunk.get("choices", ()) if c["index"] == index)
