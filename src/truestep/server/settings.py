"""The settings of a server and of an encoder worker. The command line reads them before any heavy import."""

import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

from annotated_types import Interval

from truestep.declarations import Count, Port, PositiveSize, Seconds, Settings, Size, flag, setting
from truestep.errors import ConfigError

# The JSON parser goes no deeper.
DEEPEST_JSON = 200

_server = partial(setting, topic="Server")
_tls = partial(setting, topic="TLS")
_images = partial(setting, topic="Images")
_limit = partial(setting, topic="Limits")


@dataclass(frozen=True, kw_only=True)
class HttpSettings(Settings):
    """Where to listen, and what to accept: what a server, a gateway and an encoder worker share."""

    host: str = _server("127.0.0.1", "The address to listen on.")
    port: Port = _server(8000, "The port to listen on; 0 takes a free one.")
    api_key: str | None = _server(None, "The key for every route but /health and the static pages.")
    max_body_size: PositiveSize = _limit("32MiB", "The size of a request body.")
    max_json_depth: Annotated[int, Interval(ge=1, le=DEEPEST_JSON)] = _limit(
        64, "Nested arrays and objects in a request body."
    )
    drain_seconds: Annotated[float, Interval(ge=0)] = _server(
        30.0, "How long running requests may go on after SIGTERM."
    )
    read_timeout: Seconds = _limit(30.0, "How long a client may take over its headers, or stall in its body.")
    access_log: bool = _server(True, "Log a line for each request, without its content.")
    allowed_origins: Sequence[str] = _server((), "Let web pages from these origins call the API; * is any.")
    ssl_certfile: str | None = _tls(None, "Serve HTTPS with the certificate chain in this PEM file.")
    ssl_keyfile: str | None = _tls(None, "The certificate's private key, unless that file holds it.")
    ssl_ca_certs: str | None = _tls(None, "The authorities that sign clients' certificates.")
    ssl_cert_reqs: Annotated[int, Interval(ge=0, le=2)] = _tls(
        0, "Clients' certificates are 0: not asked for, 1: optional, 2: required."
    )

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"

    @property
    def tls_options(self) -> dict[str, Any]:
        """Keyword arguments for uvicorn, whose names these settings have."""
        return {name: value for name, value in vars(self).items() if name.startswith("ssl_")}

    def __post_init__(self) -> None:
        super().__post_init__()
        # An unset shell variable must not open the server, or the whole working folder.
        for name, value in vars(self).items():
            if value == "":
                raise ConfigError(f"{flag(name)} is empty")
        # No header can carry these, so every caller would be refused. A key from a file often ends in one.
        if self.api_key and not (self.api_key.isprintable() and self.api_key == self.api_key.strip()):
            raise ConfigError("--api-key has a line break, a control character, or a space at one end")
        self._check_tls()

    def _check_tls(self) -> None:
        """Read the files now: uvicorn does so only after the model has loaded."""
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
    served_model_name: str | None = _server(None, "The model's name in the API. Default: MODEL.")
    update_root: str | None = _server(None, "Allow loading adapters and weights from below this folder.")
    weight_transfer: Literal["stream", "gloo"] | None = _server(
        None, "Take weights from a trainer's memory: as a stream, or with gloo by broadcast too."
    )
    strict_fields: bool = _server(False, "Refuse unknown request fields, instead of ignoring them.")
    response_store_size: Size = _limit("256MiB", "Responses kept for previous_response_id; 0 keeps none.")
    view_order: str | None = _images(None, "The order of the views in a /score prompt, as a,b,c.")
    num_views: Count | None = _images(None, "/score uses the first N views. Default: all.")

    @property
    def takes_updates(self) -> bool:
        return self.update_root is not None or self.weight_transfer is not None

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
        if names and (self.num_views or 0) > len(names):
            raise ConfigError(f"--num-views is {self.num_views}, but --view-order names only {len(names)}")


@dataclass(frozen=True, kw_only=True)
class EncoderSettings(HttpSettings):
    port: Port = _server(8100, "The port to listen on; 0 takes a free one.")
    max_adapter_size: PositiveSize = _limit("1GiB", "An adapter's tower part, in float32.")
    spare_adapters: Count = _limit(4, "Adapters that are kept while no request uses them.")
