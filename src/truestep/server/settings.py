"""The server's own settings. This module imports nothing heavy: the command line reads it first."""

import math
from dataclasses import dataclass
from pathlib import Path

from truestep.config import flag, parse_size, setting
from truestep.errors import ConfigError

# The JSON parser goes no deeper.
DEEPEST_JSON = 200


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Where to listen, and what to accept."""

    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(8000, "The port to listen on; 0 takes a free one.")
    served_model_name: str | None = setting(None, "The model's name in the API. Default: MODEL.")
    api_key: str | None = setting(None, "The key for every route but /health. Default: $TRUESTEP_API_KEY.")
    update_root: str | None = setting(None, "Allow loading adapters and weights from below this folder.")
    max_body_size: int | str = setting("32MiB", "The size of a request body.")
    max_json_depth: int = setting(64, "Nested arrays and objects in a request body.")
    drain_seconds: float = setting(30.0, "How long running requests may go on after SIGTERM.")
    view_order: str | None = setting(None, "The order of the views in a /score prompt, as a,b,c.")
    num_views: int | None = setting(None, "/score uses the first N views. Default: all.")

    @property
    def view_names(self) -> list[str]:
        return [] if self.view_order is None else [name.strip() for name in self.view_order.split(",")]

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ConfigError(f"--port must be from 0 to 65535, not {self.port}")
        # An unset shell variable must not open the server, or the whole working folder.
        for name in ("host", "served_model_name", "api_key", "update_root"):
            if getattr(self, name) == "":
                raise ConfigError(f"{flag(name)} is empty")
        if self.update_root is not None and not Path(self.update_root).is_dir():
            raise ConfigError(f"--update-root {self.update_root} is not a folder")
        if parse_size(self.max_body_size) < 1:
            raise ConfigError("--max-body-size must be at least 1 byte")
        if not 1 <= self.max_json_depth <= DEEPEST_JSON:
            raise ConfigError(f"--max-json-depth must be from 1 to {DEEPEST_JSON}, not {self.max_json_depth}")
        if not 0 <= self.drain_seconds < math.inf:
            raise ConfigError(f"--drain-seconds must be 0 or more, not {self.drain_seconds}")
        names = self.view_names
        if "" in names or len(set(names)) < len(names):
            raise ConfigError(f"--view-order takes distinct names, as a,b,c, not {self.view_order!r}")
        if self.num_views is not None and self.num_views < 1:
            raise ConfigError(f"--num-views must be at least 1, not {self.num_views}")
        if names and (self.num_views or 0) > len(names):
            raise ConfigError(f"--num-views is {self.num_views}, but --view-order names only {len(names)}")
