"""The fleet's actors. Ray is their only record: they are detached, named, and restarted on any node."""

import logging
import os
import socket
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from truestep.errors import ConfigError
from truestep.fleet.cluster.local import NO_STATISTICS, STAY_ON_LOOPBACK
from truestep.fleet.cluster.spec import ActorName, ServerSpec
from truestep.fleet.cluster.supervisor import Report, Supervisor
from truestep.net.addresses import is_loopback

NAMESPACE = "truestep"
HEAD = "node:__internal_head__"  # a resource that only the head node has
# On top of the drain that a server was given, and well past the default one. Then it dies with its actor.
STOP_SECONDS = 120


def require_ray() -> None:
    if find_spec("ray") is None:
        raise ConfigError("truestep cluster needs Ray: pip install 'truestep[ray]'")


class Actor(Supervisor):
    def __init__(self, member: ServerSpec) -> None:
        import ray

        # Ray lowers its workers' priority, which the server would inherit. Only root may raise it again.
        with suppress(PermissionError):
            os.setpriority(os.PRIO_PROCESS, 0, min(os.getpriority(os.PRIO_PROCESS, 0), 0))
        node = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        super().__init__(
            member.name.label,
            [*member.arguments, f"--host={node}"] if member.on_node_address else member.arguments,
            folder=member.folder,
            api_key=member.api_key,
            node=node,
            may_be_unwell=member.name.role == "gateway",
            drain_seconds=member.drain_seconds,
        )


@dataclass(frozen=True)
class ClusterNode:
    address: str
    is_head: bool
    cpus: float
    gpus: float
    resources: Mapping[str, float] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    metrics_port: int | None = None  # Ray's own


class Actors:
    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._handles: dict[ActorName, Any] = {}
        self._questions: dict[ActorName, Any] = {}  # at most one is open for each actor
        self._reports: dict[ActorName, Report] = {}
        for text in ray.util.list_named_actors():
            with suppress(ValueError):  # it has just ended, or is not ours
                self._handles[ActorName.parse(text)] = ray.get_actor(text)

    @property
    def names(self) -> list[ActorName]:
        return sorted(self._handles)

    def nodes(self) -> list[ClusterNode]:
        return [
            ClusterNode(
                node["NodeManagerAddress"],
                HEAD in has,
                has.get("CPU", 0),
                has.get("GPU", 0),
                has,
                node.get("Labels", {}),
                node.get("MetricsExportPort"),
            )
            for node in self._ray.nodes()
            if node["Alive"] and (has := node["Resources"])
        ]

    def start(self, member: ServerSpec) -> None:
        placement = member.placement
        self._handles[member.name] = (
            self._ray.remote(Actor)
            .options(
                name=str(member.name),
                get_if_exists=True,
                lifetime="detached",
                max_restarts=-1,
                max_concurrency=2,  # it reports while it stops
                num_cpus=member.cpus,
                num_gpus=member.gpus,
                resources={**placement.resources, HEAD: 0.001} if member.on_head else {**placement.resources},
                accelerator_type=placement.accelerator_type,
                label_selector={**placement.label_selector} or None,
                scheduling_strategy="SPREAD",
            )
            .remote(member)
        )

    def reports(self, seconds: float) -> dict[ActorName, Report]:
        """What each actor last said. One that has not answered is waiting for a node."""
        for name in self._handles.keys() - self._questions.keys():
            self._questions[name] = self._handles[name].report.remote()
        answered = self._wait(self._questions.values(), seconds)
        for name in [name for name, question in self._questions.items() if question in answered]:
            try:
                self._reports[name] = self._ray.get(self._questions.pop(name))
            except self._ray.exceptions.ActorUnavailableError:
                self._reports[name] = Report(state="waiting")
            except self._ray.exceptions.RayError as error:
                self._reports[name] = Report(state="failing", problem=_last_line(error))
        return {name: self._reports.get(name, Report(state="waiting")) for name in self.names}

    def stop(self, names: Iterable[ActorName]) -> None:
        """Drain these together."""
        handles = {name: self._handles.pop(name) for name in names}
        placed = [name for name in handles if name in self._reports and self._reports[name].node]
        drain = max((self._reports[name].drain_seconds for name in placed), default=0)
        self._wait([handles[name].stop.remote() for name in placed], drain + STOP_SECONDS)
        for name, handle in handles.items():
            self._ray.kill(handle)
            self._questions.pop(name, None)
            self._reports.pop(name, None)

    def _wait(self, calls: Iterable[Any], seconds: float) -> set[Any]:
        waiting = list(calls)
        return set(self._ray.wait(waiting, num_returns=len(waiting), timeout=seconds)[0] if waiting else ())


@contextmanager
def connect(address: str, environment: dict[str, str] | None = None) -> Iterator[Actors]:
    """Ray reads its environment as it is imported, so a process can reach only one cluster."""
    os.environ.update(NO_STATISTICS | (environment or {}))
    if address != "auto" and is_loopback(_require_listening(address)):
        os.environ.update(STAY_ON_LOOPBACK)
    import ray

    try:
        ray.init(address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        cause = _last_line(error.__cause__ or error)
        raise ConfigError(f"cannot join the Ray cluster at {address} from this machine: {cause}") from None
    try:
        yield Actors(ray)
    finally:
        ray.shutdown()


def _require_listening(address: str) -> str:
    """Returns the host. Ray itself would keep trying for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.netloc != address:
            raise ValueError
    except ValueError:
        raise ConfigError(f"--address takes the HOST:PORT of a Ray head, or auto, not {address!r}") from None
    try:
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"no Ray cluster answers at {address}: {error}") from None
    return parts.hostname


def _last_line(error: BaseException) -> str:
    return str(error).strip().rpartition("\n")[2]
