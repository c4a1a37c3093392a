"""`truestep gateway`."""

import gc
from inspect import Signature
from typing import Any

from truestep.fleet.settings import GatewaySettings
from truestep.server.listener import reserve
from truestep.tools.cli.flags import parameters, values_for
from truestep.tools.cli.serve import start_logging
from truestep.tools.cli.summary import log_summary


def gateway(**flags: Any) -> None:
    """One address for a fleet of servers, with routing and failover."""
    settings = GatewaySettings(**values_for(GatewaySettings, flags))
    config = settings.fleet_config()
    with reserve(settings.host, settings.port) as listener:
        start_logging()
        # These bring in the HTTP libraries.
        from truestep.fleet.gateway import GatewayServer
        from truestep.server.reference import reference_route
        from truestep.tools.cli.gateway_reference import gateway_operations

        joins = "servers may join" if settings.accepts_joins else "no server may join without --api-key"
        log_summary(f"a gateway; backends listed: {len(config.keys)}; {joins}", settings)
        server = GatewayServer(config, settings, listener, [reference_route(gateway_operations, settings)])
        gc.freeze()  # so that no collection stalls the streams to scan what start-up made
        server.serve_until_stopped()


gateway.__signature__ = Signature([*parameters(GatewaySettings)])  # type: ignore[attr-defined]
