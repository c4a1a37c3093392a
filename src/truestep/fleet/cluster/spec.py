"""The cluster file: which servers to run, what each needs, and the name and command line of each."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, cast

from truestep.config import GPU_MEMORY_SHARE
from truestep.declarations import check_setting, flag
from truestep.errors import ConfigError
from truestep.textfiles import read_toml
from truestep.version import ARITHMETIC_VERSION, version

Role = Literal["gateway", "replica", "encoder"]

COMMANDS: dict[Role, str] = {"gateway": "gateway", "replica": "serve", "encoder": "encoder"}
LISTS: dict[str, Role] = {"replicas": "replica", "encoders": "encoder"}
# Flags whose tables are `NAME=VALUE` pairs. Any other table is JSON.
PAIRS = ("lora_modules", "alias")
CHOSEN_BY_US = ("host", "port", "register", "advertise_url")
MOST_COPIES = 1000
MOST_RESOURCES = 999_999


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Which nodes will do, in Ray's terms."""

    accelerator_type: str | None = None
    label_selector: Mapping[str, str] = field(default_factory=dict)
    resources: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ServerGroup:
    """Servers that are alike."""

    role: Role
    where: str  # its table, for errors
    model: str = ""
    count: int = 1
    cpus: float
    gpus: float = 0
    placement: Placement = field(default_factory=Placement)
    flags: Mapping[str, Any]


@dataclass(frozen=True)
class ClusterSpec:
    gateway: ServerGroup
    workers: list[ServerGroup]
    folder: Path  # relative paths start here


def read_spec(path: Path) -> ClusterSpec:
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
    return ClusterSpec(_read_gateway(gateway, f"[gateway] of {path}"), workers, path.absolute().parent)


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


def _read_gateway(table: dict[str, Any], where: str) -> ServerGroup:
    flags = _flags(table, where)
    cpus = _amount(flags, "cpus", 0, where)
    if not isinstance(flags.get("host", ""), str):
        raise ConfigError(f"host in {where} must be text, not {flags['host']!r}")
    check_setting.integer(f"port in {where}", flags.get("port", 0), 0, 65535)
    return ServerGroup(role="gateway", where=where, cpus=cpus, flags=flags)


def _read_worker(role: Role, table: dict[str, Any], where: str) -> ServerGroup:
    flags = _flags(table, where)
    model, count = flags.pop("model", None), flags.pop("count", 1)
    if not isinstance(model, str) or not model.strip():
        raise ConfigError(f"{where} needs a model: a hub name or a path, in quotes")
    check_setting.integer(f"count in {where}", count, 0, MOST_COPIES)
    for name in flags.keys() & CHOSEN_BY_US:
        raise ConfigError(f"{name} in {where} cannot be set: each server takes a free port on its node")
    # `threads` and `cpus` imply each other, so that a server uses just what Ray has set aside for it.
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
    if 0 < gpus < 1:
        implied["max_memory_utilization"] = round(gpus * GPU_MEMORY_SHARE, 4)
    placement = _read_placement(flags, where)
    if placement.accelerator_type and not gpus:
        raise ConfigError(f"{where} names an accelerator_type, so it needs gpus above 0")
    return ServerGroup(
        role=role,
        where=where,
        model=model,
        count=count,
        cpus=cpus,
        gpus=gpus,
        placement=placement,
        flags=implied | flags,
    )


def _read_placement(flags: dict[str, Any], where: str) -> Placement:
    kind = flags.pop("accelerator_type", None)
    labels, resources = flags.pop("label_selector", {}), flags.pop("resources", {})
    if not (kind is None or (isinstance(kind, str) and kind)):
        raise ConfigError(f'accelerator_type in {where} must be Ray\'s name for a GPU, such as "H100"')
    if not (isinstance(labels, dict) and all(isinstance(value, str) for value in labels.values())):
        raise ConfigError(
            f'label_selector in {where} must be a table of texts, such as {{ "ray.io/zone" = "a" }}'
        )
    if not isinstance(resources, dict) or resources.keys() & {"CPU", "GPU", "memory"}:
        raise ConfigError(f"resources in {where} must be a table of custom resources, such as {{ nvme = 1 }}")
    amounts = {name: _amount(resources, name, 0, f"resources of {where}") for name in sorted(resources)}
    return Placement(accelerator_type=kind, label_selector=dict(sorted(labels.items())), resources=amounts)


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
    amount = check_setting.number(f"{name} in {where}", flags.pop(name, default), ge=0, le=MOST_RESOURCES)
    if 0 < amount < 0.001:  # finer than Ray counts
        raise check_setting.error(f"{name} in {where}", "0, or a number from 0.001 up", amount)
    return amount


@dataclass(frozen=True, order=True)
class ActorName:
    """It changes with the server's settings, and says what the actor is even while that has no node."""

    role: Role
    model: str
    digest: str
    number: int

    def __str__(self) -> str:
        return f"{self.role}/{self.model}/{self.digest}/{self.number}"

    @property
    def label(self) -> str:
        return f"{self.role} {self.number} of {self.model}" if self.model else f"the {self.role}"

    @classmethod
    def parse(cls, text: str) -> Self:
        role, _, rest = text.partition("/")
        model, digest, number = rest.rsplit("/", 2)
        return cls(cast(Role, role), model, digest, int(number))


@dataclass(frozen=True, kw_only=True)
class ServerSpec:
    """One server to run."""

    name: ActorName
    arguments: list[str]
    cpus: float
    gpus: float
    placement: Placement
    on_head: bool
    folder: str
    on_node_address: bool  # it listens on the address of whichever node it gets
    api_key: str | None = field(repr=False)
    drain_seconds: float = 0  # if the file gives any


@dataclass(frozen=True)
class GatewayAddress:
    """Where the gateway listens, and the URL by which the cluster's nodes reach it."""

    host: str
    port: int
    url: str
    worker_host: str | None  # None is the address of each worker's node
    head_only: bool = False  # no other node can reach it


def members(spec: ClusterSpec, address: GatewayAddress, api_key: str | None) -> Iterator[ServerSpec]:
    """The gateway, then the workers with the largest needs first, since they are the hardest to place."""
    numbers: Counter[str] = Counter()
    for group in (spec.gateway, *sorted(spec.workers, key=lambda x: (x.gpus, x.cpus), reverse=True)):
        command = _command(group, address)
        versions = [version(), ARITHMETIC_VERSION]  # replicas refuse encoders of other arithmetic
        needs = [group.cpus, group.gpus, asdict(group.placement)]
        identity = json.dumps([command, *needs, str(spec.folder), api_key, *versions])
        digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
        for _ in range(group.count):
            numbers[digest] += 1
            yield ServerSpec(
                name=ActorName(group.role, group.model, digest, numbers[digest]),
                arguments=command,
                cpus=group.cpus,
                gpus=group.gpus,
                placement=group.placement,
                # Workers know the gateway by its address, and only the head's lasts as long as the cluster.
                on_head=group.role == "gateway" or address.head_only,
                folder=str(spec.folder),
                on_node_address=group.role != "gateway" and address.worker_host is None,
                api_key=api_key,
                drain_seconds=float(group.flags.get("drain_seconds", 0)),
            )


def _command(group: ServerGroup, address: GatewayAddress) -> list[str]:
    ours: dict[str, object] = {"host": address.host, "port": address.port}
    if group.role != "gateway":
        ours = {"host": address.worker_host, "port": 0, "register": address.url}
    flags = {name: value for name, value in sorted({**group.flags, **ours}.items()) if value is not None}
    return [COMMANDS[group.role], *filter(None, [group.model]), *arguments(flags)]
