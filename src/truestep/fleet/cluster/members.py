"""The servers that a plan asks for, each under a name that changes when its settings do."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self, cast

from truestep.fleet.cluster.plan import COMMANDS, Group, Plan, Role, arguments
from truestep.version import ARITHMETIC_VERSION, version


@dataclass(frozen=True, order=True)
class Name:
    """It says what an actor is even while the actor has no node, and so cannot answer."""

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
class Member:
    name: Name
    arguments: list[str]
    cpus: float
    gpus: float
    folder: str
    on_node_address: bool  # it listens on the address of whichever node it gets
    api_key: str | None = field(repr=False)


@dataclass(frozen=True)
class Entrance:
    """Where the gateway listens, and the URL by which the cluster's nodes reach it."""

    host: str
    port: int
    url: str
    worker_host: str | None  # None is the address of each worker's node


def members(plan: Plan, entrance: Entrance, api_key: str | None) -> Iterator[Member]:
    """The gateway, then the workers with the largest needs first, since they are the hardest to place."""
    numbers: Counter[str] = Counter()
    for group in (plan.gateway, *sorted(plan.workers, key=lambda x: (x.gpus, x.cpus), reverse=True)):
        command = _command(group, entrance)
        versions = [version(), ARITHMETIC_VERSION]  # replicas refuse encoders of other arithmetic
        identity = json.dumps([command, group.cpus, group.gpus, str(plan.folder), api_key, *versions])
        digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
        for _ in range(group.count):
            numbers[digest] += 1
            yield Member(
                name=Name(group.role, group.model, digest, numbers[digest]),
                arguments=command,
                cpus=group.cpus,
                gpus=group.gpus,
                folder=str(plan.folder),
                on_node_address=group.role != "gateway" and entrance.worker_host is None,
                api_key=api_key,
            )


def _command(group: Group, entrance: Entrance) -> list[str]:
    ours: dict[str, object] = {"host": entrance.host, "port": entrance.port}
    if group.role != "gateway":
        ours = {"host": entrance.worker_host, "port": 0, "register": entrance.url}
    flags = {name: value for name, value in sorted({**group.flags, **ours}.items()) if value is not None}
    return [COMMANDS[group.role], *filter(None, [group.model]), *arguments(flags)]
