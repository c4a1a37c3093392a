"""Running a gateway."""

import socket
from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.routing import BaseRoute

from truestep.fleet.app import create_gateway_app
from truestep.fleet.failover import Fleet, open_fleet
from truestep.fleet.plan import Plan
from truestep.fleet.settings import GatewaySettings
from truestep.server.draining import DrainingServer


class GatewayServer(DrainingServer):
    fleet: Fleet

    def __init__(
        self,
        plan: Plan,
        settings: GatewaySettings,
        listener: socket.socket,
        more_routes: Sequence[BaseRoute] = (),
    ) -> None:
        super().__init__(Starlette(), self._end_requests, settings, listener)
        self._plan = plan
        self._gateway_settings = settings
        self._more_routes = more_routes

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        # The fleet belongs to the event loop, so the real application can be made only once that runs.
        async with open_fleet(self._plan) as self.fleet:
            self.config.app = create_gateway_app(self.fleet, self._gateway_settings, self._more_routes)
            await super().serve(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.fleet.registry.keep_members()
        await super().shutdown(sockets)

    def _end_requests(self) -> None:
        self._loop.call_soon_threadsafe(self.fleet.stop, "the gateway has stopped")
