"""A scripted server, for what a real one does rarely or slowly."""

import asyncio
import threading
from contextlib import contextmanager

from aiohttp import web


def echo(body):
    return web.json_response({"model": body.get("model", "m"), "echo": body, "usage": {"total_tokens": 1}})


def refusal(status, code, **headers):
    return web.json_response({"error": {"code": code, "message": code}}, status=status, headers=headers)


class StandIn:
    def __init__(self):
        self.url = ""
        self.bodies = []
        self.hung = False
        self.listed = [{"id": "m"}, {"id": "other"}]

    async def answer(self, request, body):
        """Tests replace this."""
        return echo(body)

    async def post(self, request):
        self.bodies.append(body := await request.json())
        return await self.answer(request, body)

    async def models(self, request):
        while self.hung:
            await asyncio.sleep(0.01)
        return web.json_response({"data": self.listed})


@contextmanager
def standing_in():
    server, app, loop = StandIn(), web.Application(), asyncio.new_event_loop()
    app.add_routes([web.get("/v1/models", server.models), web.post("/{path:.*}", server.post)])
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result(60)
        loop.call_soon_threadsafe(loop.stop)
        thread.join(60)
        loop.close()
