"""The settings of a gateway, of a client, and of a server that joins a gateway. They import nothing heavy."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

from annotated_types import Interval

from truestep.declarations import NonNegative, Port, PositiveSize, Seconds, Size, flag, setting
from truestep.errors import ConfigError
from truestep.net.addresses import base_url, check_key, host_of, is_local, is_loopback, is_wildcard
from truestep.server.settings import DEEPEST_JSON, HttpSettings
from truestep.textfiles import read_toml

Aliases = Mapping[str, str | Sequence[str]]

_TOML_TYPES: dict[type, str] = {str: "a string", list: "an array", dict: "a table"}

_fleet = partial(setting, topic="Fleet")


@dataclass(frozen=True, kw_only=True)
class FleetConfig:
    """What a fleet starts from, for the gateway and the client alike."""

    keys: Mapping[str, str | None] = field(repr=False)  # each listed replica's URL, and its API key
    aliases: Mapping[str, Sequence[str]]
    retries: int
    probe_timeout: float
    reply_timeout: float
    sleep_after: float = math.inf  # seconds without a request, after which nothing is probed until the next
    try_every_replica: bool = False  # even if that takes more than `retries`


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(HttpSettings):
    port: Port = setting(8080, "The port to listen on; 0 takes a free one.", "Server")
    # By default the limit is each replica's own, which may be above the usual one.
    max_json_depth: Annotated[int, Interval(ge=1, le=DEEPEST_JSON)] = setting(
        DEEPEST_JSON, "Nested arrays and objects in a request body.", "Limits"
    )
    response_store_size: Size = _fleet("256MiB", "Responses kept for previous_response_id; 0 keeps none.")
    backend: Sequence[str] = _fleet(
        (), "The URL of an OpenAI-compatible server. Its variable is TRUESTEP_BACKENDS."
    )
    config: str | None = _fleet(None, "A TOML file of backends and aliases.")
    alias: Mapping[str, str] = _fleet({}, "Another name for a model, as ALIAS=MODEL.")
    backend_api_key: str | None = _fleet(None, "The backends' key. Default: --api-key.")
    retries: NonNegative = _fleet(3, "Further attempts at a request, after a backend has failed it.")
    probe_timeout: Seconds = _fleet(3.0, "Seconds to answer a health probe. Missing two in a row is a hang.")
    reply_timeout: Seconds = _fleet(3600.0, "Seconds of silence on a request, though probes are answered.")
    member_timeout: Seconds = _fleet(10.0, "Seconds without a heartbeat until a joined server is dropped.")
    state_dir: str | None = _fleet(None, "A folder in which the newest updates outlast a restart.")
    max_stream_size: PositiveSize = _fleet("64GiB", "The size of streamed weights, which are kept on disk.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_key("--backend-api-key", self.key_for_replicas)

    @property
    def key_for_replicas(self) -> str | None:
        return self.api_key if self.backend_api_key is None else self.backend_api_key

    @property
    def accepts_joins(self) -> bool:
        """Whoever joins is sent other people's prompts, so not just anyone may."""
        return self.api_key is not None or is_loopback(self.host)

    def fleet_config(self) -> FleetConfig:
        """What the flags and the file list, together."""
        keys = {base_url(url, "--backend"): self.key_for_replicas for url in self.backend}
        file: dict[str, Any] = {}
        if self.config is not None:
            file = _checked_table(read_toml(self.config), self.config, backends=list, aliases=dict)
        for number, entry in enumerate(file.get("backends", ()), 1):
            url, key = _listed_replica(entry, f"backend {number} of {self.config}")
            keys[url] = key or self.key_for_replicas
        if not keys and not self.accepts_joins:
            raise ConfigError(f"a gateway on {self.host} needs a --backend, or --api-key to let servers join")
        return FleetConfig(
            keys=keys,
            aliases=checked_aliases({**file.get("aliases", {}), **self.alias}),
            retries=self.retries,
            probe_timeout=self.probe_timeout,
            reply_timeout=self.reply_timeout,
        )


@dataclass(frozen=True, kw_only=True)
class JoinSettings:
    register: Sequence[str] = _fleet((), "The URL of a gateway to join; repeat it for several.")
    advertise_url: str | None = _fleet(None, "Where gateways reach us. Default: from --host and --port.")
    register_api_key: str | None = _fleet(None, "The gateways' key. Default: --api-key.")
    discover_encoders: bool = _fleet(False, "Load no vision tower: use the encoders that join the gateways.")

    def __post_init__(self) -> None:
        for name in ("advertise_url", "register_api_key", "discover_encoders"):
            if getattr(self, name) not in (None, False) and not self.register:
                raise ConfigError(f"{flag(name)} needs --register")
        check_key("--register-api-key", self.register_api_key)

    @property
    def gateways(self) -> list[str]:
        return list(dict.fromkeys(base_url(url, "--register") for url in self.register))

    def advertised(self, listening: str) -> str:
        """The URL to give the gateways, for a server that listens on this one."""
        url = listening if self.advertise_url is None else base_url(self.advertise_url, "--advertise-url")
        host = host_of(url)
        remote = [gateway for gateway in self.gateways if not is_local(host_of(gateway))]
        if remote and is_local(host):
            raise ConfigError(
                f"the gateway at {remote[0]} cannot reach this server at {url}: "
                "give an address that other machines can use with --advertise-url, and listen on it (--host)"
            )
        return url.replace(host, "::1" if ":" in host else "127.0.0.1", 1) if is_wildcard(host) else url


def checked_aliases(aliases: Aliases) -> dict[str, list[str]]:
    """Each alias with the names that it stands for."""
    if not isinstance(aliases, Mapping):
        raise ConfigError("aliases must map each alias to a model's name, or to a list of names")
    lists = {}
    for alias, given in aliases.items():
        names = list(given) if isinstance(given, list | tuple) else [given]
        if not names or not all(isinstance(name, str) and name for name in (alias, *names)):
            raise ConfigError(f"the alias {alias!r} must stand for a model's name, or for a list of names")
        lists[alias] = list(dict.fromkeys(map(str, names)))
    return lists


def _listed_replica(entry: object, where: str) -> tuple[str, str | None]:
    given = {"url": entry} if isinstance(entry, str) else entry
    table = _checked_table(given, where, url=str, api_key=str, api_key_env=str)
    key = table.get("api_key")
    if (variable := table.get("api_key_env")) is not None:
        if key is not None:
            raise ConfigError(f"{where} has both api_key and api_key_env")
        if (key := os.environ.get(variable)) is None:
            raise ConfigError(f"{where} takes its key from ${variable}, which is not set")
    check_key(f"the key of {where}", key)
    if "url" not in table:
        raise ConfigError(f"{where} has no url")
    return base_url(table["url"], where), key


def _checked_table(table: object, where: str, /, **kinds: type) -> dict[str, Any]:
    """The table, if it has only these keys, each of its type. A misspelt key is refused, not ignored."""
    if not isinstance(table, dict):
        raise ConfigError(f"{where} must be a table")
    for key, value in table.items():
        if key not in kinds:
            raise ConfigError(f"{where} has the unknown key {key!r}; it takes {', '.join(kinds)}")
        if not isinstance(value, kinds[key]):
            raise ConfigError(f"{key} in {where} must be {_TOML_TYPES[kinds[key]]}")
    return table
