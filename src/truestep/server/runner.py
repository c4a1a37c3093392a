"""An engine's server."""

import socket

from truestep.engine.served import ServedModel
from truestep.server.app import create_app
from truestep.server.draining import DrainingServer
from truestep.server.settings import ServerSettings


class Server(DrainingServer):
    def __init__(self, engine: ServedModel, settings: ServerSettings, listener: socket.socket) -> None:
        super().__init__(create_app(engine, settings), engine.close, settings, listener)
        self.engine = engine
