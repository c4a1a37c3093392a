"""Running a gateway."""

import resource
import socket
from contextlib import suppress

from starlette.applications import Starlette

from truestep.fleet.app import create_gateway_app
from truestep.fleet.failover import Fleet, open_fleet
from truestep.fleet.plan import Plan
from truestep.fleet.settings import GatewaySettings
from truestep.server.draining import DrainingServer


class GatewayServer(DrainingServer):
    fleet: Fleet

    def __init__(self, plan: Plan, settings: GatewaySettings, listener: socket.socket) -> None:
        super().__init__(Starlette(), self._end_requests, settings, listener)
        self._plan = plan
        self._gateway_settings = settings

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        _allow_many_connections()
        # The fleet belongs to the event loop, so the real application can be made only once that runs.
        async with open_fleet(self._plan) as self.fleet:
            self.config.app = create_gateway_app(self.fleet, self._gateway_settings)
            await super().serve(sockets)

    def _end_requests(self) -> None:
        self._loop.call_soon_threadsafe(self.fleet.stop, "the gateway has stopped")


def _allow_many_connections() -> None:
    """A stream takes two, and the usual limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports no limit, but refuses that
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
