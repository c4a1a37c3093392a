"""The settings of a gateway, and of a server that joins one. The command line reads them first."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from truestep.addresses import base_url, host_of, is_local, is_loopback, is_wildcard
from truestep.declarations import Port, flag, setting
from truestep.errors import ConfigError
from truestep.fleet.plan import Plan, check_key, check_retries, check_seconds, checked_aliases
from truestep.fleet.tomlfiles import checked, read_toml
from truestep.server.settings import HttpSettings


def _fleet(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help, "topic": "Fleet"})


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(HttpSettings):
    port: Port = setting(8080, "The port to listen on; 0 takes a free one.", "Server")
    backend: Sequence[str] = _fleet(
        (), "The URL of an OpenAI-compatible server. Its variable is TRUESTEP_BACKENDS."
    )
    config: str | None = _fleet(None, "A TOML file of backends and aliases.")
    alias: Mapping[str, str] = field(
        default_factory=dict, metadata={"help": "Another name for a model, as ALIAS=MODEL.", "topic": "Fleet"}
    )
    backend_api_key: str | None = _fleet(None, "The backends' key. Default: --api-key.")
    retries: int = _fleet(3, "Further attempts at a request, after a backend has failed it.")
    probe_timeout: float = _fleet(3.0, "Seconds to answer a health probe. Missing two in a row is a hang.")
    reply_timeout: float = _fleet(3600.0, "Seconds of silence on a request, though probes are answered.")
    member_timeout: float = _fleet(10.0, "Seconds without a heartbeat until a joined server is dropped.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_key("--backend-api-key", self.key_for_backends)
        check_retries("--retries", self.retries)
        for name in ("probe_timeout", "reply_timeout", "member_timeout"):
            check_seconds(flag(name), getattr(self, name))

    @property
    def key_for_backends(self) -> str | None:
        return self.api_key if self.backend_api_key is None else self.backend_api_key

    @property
    def accepts_joins(self) -> bool:
        """Whoever joins is sent other people's prompts, so not just anyone may."""
        return self.api_key is not None or is_loopback(self.host)

    def plan(self) -> Plan:
        """What the flags and the file list, together."""
        keys = {base_url(url, "--backend"): self.key_for_backends for url in self.backend}
        file: dict[str, Any] = {}
        if self.config is not None:
            file = checked(read_toml(self.config), self.config, backends=list, aliases=dict)
        for number, entry in enumerate(file.get("backends", ()), 1):
            url, key = _listed_backend(entry, f"backend {number} of {self.config}")
            keys[url] = key or self.key_for_backends
        if not keys and not self.accepts_joins:
            raise ConfigError(f"a gateway on {self.host} needs a --backend, or --api-key to let servers join")
        return Plan(
            keys=keys,
            aliases=checked_aliases({**file.get("aliases", {}), **self.alias}),
            retries=self.retries,
            probe_timeout=self.probe_timeout,
            reply_timeout=self.reply_timeout,
        )


def _listed_backend(entry: object, where: str) -> tuple[str, str | None]:
    given = {"url": entry} if isinstance(entry, str) else entry
    table = checked(given, where, url=str, api_key=str, api_key_env=str)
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
