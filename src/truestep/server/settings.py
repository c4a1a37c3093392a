"""The server's own settings. This module imports nothing heavy: the command line reads it first."""

import math
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from truestep.config import flag, parse_size, setting
from truestep.errors import ConfigError

# The JSON parser goes no deeper.
DEEPEST_JSON = 200


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    """Where to listen, and what to accept: what a server, a gateway and an encoder worker share."""

    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(8000, "The port to listen on; 0 takes a free one.")
    api_key: str | None = setting(None, "The key for every route but /health and the static pages.")
    max_body_size: int | str = setting("32MiB", "The size of a request body.")
    max_json_depth: int = setting(64, "Nested arrays and objects in a request body.")
    drain_seconds: float = setting(30.0, "How long running requests may go on after SIGTERM.")
    access_log: bool = setting(True, "Log a line for each request, without its content.")
    ssl_certfile: str | None = setting(None, "Serve HTTPS with the certificate chain in this PEM file.")
    ssl_keyfile: str | None = setting(None, "The certificate's private key, unless that file holds it.")
    ssl_ca_certs: str | None = setting(None, "The authorities that sign clients' certificates.")
    ssl_cert_reqs: int = setting(0, "Clients' certificates are 0: not asked for, 1: optional, 2: required.")

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"

    @property
    def tls_options(self) -> dict[str, Any]:
        """Keyword arguments for uvicorn, whose names these settings have."""
        return {name: value for name, value in vars(self).items() if name.startswith("ssl_")}

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ConfigError(f"--port must be from 0 to 65535, not {self.port}")
        # An unset shell variable must not open the server, or the whole working folder.
        for name, value in vars(self).items():
            if value == "":
                raise ConfigError(f"{flag(name)} is empty")
        # No header can carry these, so every caller would be refused. A key from a file often ends in one.
        if self.api_key and not (self.api_key.isprintable() and self.api_key == self.api_key.strip()):
            raise ConfigError("--api-key has a line break, a control character, or a space at one end")
        if parse_size(self.max_body_size) < 1:
            raise ConfigError("--max-body-size must be at least 1 byte")
        if not 1 <= self.max_json_depth <= DEEPEST_JSON:
            raise ConfigError(f"--max-json-depth must be from 1 to {DEEPEST_JSON}, not {self.max_json_depth}")
        if not 0 <= self.drain_seconds < math.inf:
            raise ConfigError(f"--drain-seconds must be 0 or more, not {self.drain_seconds}")
        self._check_tls()

    def _check_tls(self) -> None:
        """Read the files now: uvicorn does so only after the model has loaded."""
        if self.ssl_cert_reqs not in (0, 1, 2):
            raise ConfigError(f"--ssl-cert-reqs must be 0, 1 or 2, not {self.ssl_cert_reqs}")
        if bool(self.ssl_cert_reqs) != bool(self.ssl_ca_certs):
            raise ConfigError("to check clients, give both --ssl-ca-certs and --ssl-cert-reqs 1 or 2")
        given = {name: value for name, value in self.tls_options.items() if isinstance(value, str)}
        if self.ssl_certfile is None:
            if given:
                raise ConfigError(f"{flag(next(iter(given)))} needs --ssl-certfile")
            return
        for name, path in given.items():
            if not Path(path).is_file():
                raise ConfigError(f"{flag(name)} {path} is not a file")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        wanted = "--ssl-certfile and --ssl-keyfile must hold a PEM certificate and its key"
        try:
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, _refuse_passphrase)
            if self.ssl_ca_certs:
                wanted = "--ssl-ca-certs must hold PEM certificates"
                context.load_verify_locations(self.ssl_ca_certs)
        except OSError as error:
            raise ConfigError(f"{wanted}: {error.strerror}") from None


def _refuse_passphrase() -> NoReturn:
    raise ConfigError("--ssl-keyfile has a passphrase: remove it with `openssl pkey`")


@dataclass(frozen=True, kw_only=True)
class ServerSettings(HttpSettings):
    served_model_name: str | None = setting(None, "The model's name in the API. Default: MODEL.")
    update_root: str | None = setting(None, "Allow loading adapters and weights from below this folder.")
    view_order: str | None = setting(None, "The order of the views in a /score prompt, as a,b,c.")
    num_views: int | None = setting(None, "/score uses the first N views. Default: all.")

    @property
    def view_names(self) -> list[str]:
        return [] if self.view_order is None else [name.strip() for name in self.view_order.split(",")]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.update_root is not None and not Path(self.update_root).is_dir():
            raise ConfigError(f"--update-root {self.update_root} is not a folder")
        names = self.view_names
        if "" in names or len(set(names)) < len(names):
            raise ConfigError(f"--view-order takes distinct names, as a,b,c, not {self.view_order!r}")
        if self.num_views is not None and self.num_views < 1:
            raise ConfigError(f"--num-views must be at least 1, not {self.num_views}")
        if names and (self.num_views or 0) > len(names):
            raise ConfigError(f"--num-views is {self.num_views}, but --view-order names only {len(names)}")
