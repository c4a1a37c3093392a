"""The cluster file: which servers to run, how many, and what each needs."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from truestep.declarations import flag
from truestep.errors import ConfigError
from truestep.fleet.tomlfiles import read_toml

Role = Literal["gateway", "replica", "encoder"]

COMMANDS: dict[Role, str] = {"gateway": "gateway", "replica": "serve", "encoder": "encoder"}
LISTS: dict[str, Role] = {"replicas": "replica", "encoders": "encoder"}
# Flags whose tables are `NAME=VALUE` pairs. Any other table is JSON.
PAIRS = ("lora_modules", "alias")
CHOSEN_BY_US = ("host", "port", "register", "advertise_url")
MOST_COPIES = 1000


@dataclass(frozen=True, kw_only=True)
class Group:
    """Servers that are alike."""

    role: Role
    where: str  # its table, for errors
    model: str = ""
    count: int = 1
    cpus: float
    gpus: float = 0
    flags: Mapping[str, Any]


@dataclass(frozen=True)
class Plan:
    gateway: Group
    workers: list[Group]
    folder: Path  # relative paths start here


def read_plan(path: Path) -> Plan:
    document = _with_underscores(read_toml(path), str(path))
    for key in document.keys() - {"gateway", *LISTS}:
        raise ConfigError(f"{path} has the key {key}: it takes [gateway], [[replicas]] and [[encoders]]")
    if not isinstance(gateway := document.get("gateway", {}), dict):
        raise ConfigError(f"gateway in {path} must be one table: write [gateway]")
    workers = [
        _read_worker(role, table, where)
        for key, role in LISTS.items()
        for table, where in _tables(document.get(key, []), key, path)
    ]
    if not any(group.role == "replica" for group in workers):
        raise ConfigError(f"{path} has no [[replicas]] table")
    return Plan(_read_gateway(gateway, f"[gateway] of {path}"), workers, path.absolute().parent)


def arguments(flags: Mapping[str, Any]) -> Iterator[str]:
    """The command line that says the same."""
    for name, value in flags.items():
        if isinstance(value, bool):
            yield flag(name if value else f"no_{name}")
        elif isinstance(value, dict) and name in PAIRS:
            yield from (f"{flag(name)}={key}={item}" for key, item in value.items())
        elif isinstance(value, dict):
            yield f"{flag(name)}={json.dumps(value, default=str)}"
        else:
            yield from (f"{flag(name)}={item}" for item in (value if isinstance(value, list) else [value]))


def _tables(value: object, key: str, path: Path) -> Iterator[tuple[dict[str, Any], str]]:
    tables = value if isinstance(value, list) else [value]  # one [replicas] table can mean nothing else
    for number, table in enumerate(tables, 1):
        if not isinstance(table, dict):
            raise ConfigError(f"{key} in {path} must be tables: write [[{key}]] above each")
        yield table, f"[[{key}]] {number} of {path}"


def _read_gateway(table: dict[str, Any], where: str) -> Group:
    flags = _flags(table, where)
    cpus = _amount(flags, "cpus", 0, where)
    if not isinstance(flags.get("host", ""), str):
        raise ConfigError(f"host in {where} must be text, not {flags['host']!r}")
    if type(port := flags.get("port", 0)) is not int or not 0 <= port <= 65535:
        raise ConfigError(f"port in {where} must be a whole number from 0 to 65535, not {port!r}")
    return Group(role="gateway", where=where, cpus=cpus, flags=flags)


def _read_worker(role: Role, table: dict[str, Any], where: str) -> Group:
    flags = _flags(table, where)
    model, count = flags.pop("model", None), flags.pop("count", 1)
    if not isinstance(model, str) or not model.strip():
        raise ConfigError(f"{where} needs a model: a hub name or a path, in quotes")
    if type(count) is not int or not 0 <= count <= MOST_COPIES:
        raise ConfigError(f"count in {where} must be a whole number from 0 to {MOST_COPIES}, not {count!r}")
    for name in flags.keys() & CHOSEN_BY_US:
        raise ConfigError(f"{name} in {where} cannot be set: each server takes a free port on its node")
    # Each of these implies the other, so that a server uses just what Ray has set aside for it.
    threads = flags.get("threads")
    cpus = _amount(flags, "cpus", threads if type(threads) is int and threads > 0 else 1, where)
    gpus = _amount(flags, "gpus", 0, where)
    if gpus > 1 and gpus % 1:
        raise ConfigError(f"gpus in {where} must be a whole number, or a fraction below 1, not {gpus}")
    if not gpus and any(str(flags.get(name)).startswith("cuda") for name in ("device", "backend")):
        raise ConfigError(f"{where} asks for cuda, so it needs gpus above 0")
    implied: dict[str, Any] = {"device": "cuda" if gpus else "cpu", "threads": max(1, int(cpus))}
    if gpus > 1:
        implied["tensor_parallel_size"] = int(gpus)
    return Group(
        role=role, where=where, model=model, count=count, cpus=cpus, gpus=gpus, flags=implied | flags
    )


def _flags(table: dict[str, Any], where: str) -> dict[str, Any]:
    flags = _with_underscores(table, where)
    for name in flags:
        if name.endswith("api_key"):
            raise ConfigError(f"{name} in {where} would be on a command line: set TRUESTEP_API_KEY instead")
        if name.startswith("ssl_"):
            raise ConfigError(f"{name} in {where} is not supported: put a TLS proxy before the gateway")
    return flags


def _with_underscores(table: dict[str, Any], where: str) -> dict[str, Any]:
    """A key may be spelled as the flag, or as the Python option."""
    renamed: dict[str, Any] = {}
    for key, value in table.items():
        if (name := key.lstrip("-").replace("-", "_")) in renamed:
            raise ConfigError(f"{where} sets {name} twice")
        renamed[name] = value
    return renamed


def _amount(flags: dict[str, Any], name: str, default: int, where: str) -> float:
    value = flags.pop(name, default)
    if type(value) not in (int, float) or not (value == 0 or 0.001 <= value < 1e6):
        raise ConfigError(f"{name} in {where} must be 0, or a number from 0.001 up, not {value!r}")
    return float(value)
