"""An encoder worker's own settings. Like the server's, they import nothing heavy."""

from dataclasses import dataclass

from truestep.config import parse_size, setting
from truestep.errors import ConfigError
from truestep.server.settings import HttpSettings


@dataclass(frozen=True, kw_only=True)
class EncoderSettings(HttpSettings):
    port: int = setting(8100, "The port to listen on; 0 takes a free one.")
    max_adapter_size: int | str = setting("1GiB", "The size of an adapter's tower part, in float32.")
    spare_adapters: int = setting(4, "Adapters that are kept while no request uses them.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if parse_size(self.max_adapter_size) < 1:
            raise ConfigError("--max-adapter-size must be at least 1 byte")
        if self.spare_adapters < 1:
            raise ConfigError(f"--spare-adapters must be at least 1, not {self.spare_adapters}")
