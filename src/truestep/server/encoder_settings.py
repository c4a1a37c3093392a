"""An encoder worker's own settings. Like the server's, they import nothing heavy."""

from dataclasses import dataclass

from truestep.declarations import Count, Port, PositiveSize, setting
from truestep.server.settings import HttpSettings


@dataclass(frozen=True, kw_only=True)
class EncoderSettings(HttpSettings):
    port: Port = setting(8100, "The port to listen on; 0 takes a free one.", "Server")
    max_adapter_size: PositiveSize = setting("1GiB", "An adapter's tower part, in float32.", "Limits")
    spare_adapters: Count = setting(4, "Adapters that are kept while no request uses them.", "Limits")
