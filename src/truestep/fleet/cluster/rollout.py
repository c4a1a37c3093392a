"""Brings the running fleet to what the cluster file asks for, and keeps serving while it does."""

import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from truestep.errors import ConfigError
from truestep.fleet.cluster.actors import Actors, ClusterNode
from truestep.fleet.cluster.local import LOOPBACK
from truestep.fleet.cluster.spec import (
    ActorName,
    ClusterSpec,
    GatewayAddress,
    ServerGroup,
    ServerSpec,
    members,
)
from truestep.fleet.cluster.supervisor import Report
from truestep.net.addresses import authorization, is_loopback, is_wildcard
from truestep.net.http import fetch_blocking
from truestep.net.replies import PeerError

DEFAULT_PORT = 8080
OTHER_PORT = 8081  # KubeRay gives 8080 to Ray's metrics
POLL_SECONDS = 0.25
ANSWER_SECONDS = 5  # an actor that has a node answers well within this


def roll_out(
    actors: Actors,
    spec: ClusterSpec,
    api_key: str | None,
    seconds: float,
    say: Callable[[str], None],
    room_seconds: float,
) -> str:
    """Returns the gateway's URL once every server has joined it. Those that have not changed run on."""
    deadline, reports = time.monotonic() + seconds, actors.reports(ANSWER_SECONDS)
    address = choose_address(spec, actors.nodes(), reports, api_key)
    wanted = {member.name: member for member in members(spec, address, api_key)}
    gateway, *workers = wanted
    rollout = _Rollout(actors, spec, wanted, address.url, api_key, deadline, say, room_seconds)
    rollout.retire([name for name in rollout.surplus if _is_in_the_way(name, reports[name], address)])
    rollout.start([gateway])
    rollout.start(workers)
    rollout.retire(rollout.surplus)
    return address.url


def take_down(actors: Actors) -> None:
    actors.reports(ANSWER_SECONDS)
    _drain(actors, actors.names)


def shortage(spec: ClusterSpec, nodes: Sequence[ClusterNode]) -> str | None:
    """Why these nodes cannot hold the spec, if that is plain without placing it."""
    groups = [group for group in (spec.gateway, *spec.workers) if group.count]
    for resource in ("cpus", "gpus"):
        needed = sum(group.count * getattr(group, resource) for group in groups)
        if needed > (total := sum(getattr(node, resource) for node in nodes)) + 1e-6:
            return f"the file asks for {needed:g} {resource} in all, but the cluster has {total:g}"
    for group in groups:
        if not (suitable := [node for node in nodes if _suits(node, group)]):
            return f"no node has the accelerator_type, labels and resources that {group.where} asks for"
        if not any(group.cpus <= node.cpus and group.gpus <= node.gpus for node in suitable):
            return f"no node has the {group.cpus:g} cpus and {group.gpus:g} gpus that {group.where} asks for"
    return None


def _suits(node: ClusterNode, group: ServerGroup) -> bool:
    """Selectors with an operator, such as `!a` or `in(a,b)`, are left to Ray."""
    wanted = group.placement
    plain = {key: value for key, value in wanted.label_selector.items() if not value.startswith(("!", "in("))}
    return (
        (wanted.accelerator_type is None or f"accelerator_type:{wanted.accelerator_type}" in node.resources)
        and plain.items() <= node.labels.items()
        and all(amount <= node.resources.get(name, 0) for name, amount in wanted.resources.items())
    )


def choose_address(
    spec: ClusterSpec, nodes: Sequence[ClusterNode], reports: Mapping[ActorName, Report], api_key: str | None
) -> GatewayAddress:
    head_node = next(node for node in nodes if node.is_head)
    head = head_node.address
    one_machine = all(node.address == head for node in nodes)
    host = spec.gateway.flags.get("host", LOOPBACK if one_machine and api_key is None else head)
    if is_loopback(host) and not one_machine:
        raise ConfigError(f"host in {spec.gateway.where} is {host}, which the other nodes cannot reach")
    if not is_loopback(host) and api_key is None:
        raise ConfigError(f"a gateway on {host} lets servers join only with a key: set TRUESTEP_API_KEY")
    if is_loopback(host) and not is_loopback(head) and (lack := shortage(spec, nodes)):
        advice = f"remove host from {spec.gateway.where}" if api_key else "set TRUESTEP_API_KEY"
        raise ConfigError(f"{lack}, and nodes that join later could not reach a gateway on {host}: {advice}")
    usual = OTHER_PORT if head_node.metrics_port == DEFAULT_PORT else DEFAULT_PORT
    port = spec.gateway.flags.get("port", usual) or _running_port(reports) or _free_port()
    if port == head_node.metrics_port:
        raise ConfigError(
            f"port in {spec.gateway.where} is {port}, where Ray has its metrics: choose another"
        )
    reached_at = head if is_wildcard(host) else host
    url = f"http://[{reached_at}]:{port}" if ":" in reached_at else f"http://{reached_at}:{port}"
    # On a local cluster, the node's own address is one that a gateway beyond loopback would refuse.
    worker_host = reached_at if is_loopback(reached_at) or is_loopback(head) else None
    return GatewayAddress(host, port, url, worker_host, is_loopback(reached_at) and not is_loopback(head))


def _drain(actors: Actors, names: Sequence[ActorName]) -> None:
    """Replicas stop before their encoders and the gateway, so that running requests can finish."""
    for role in ("replica", "encoder", "gateway"):
        actors.stop([name for name in names if name.role == role])


def _is_in_the_way(name: ActorName, report: Report, address: GatewayAddress) -> bool:
    """An old server that serves nobody, or an old gateway on the port that the new one needs."""
    return not report.url or (name.role == "gateway" and urlsplit(report.url).port == address.port)


def _running_port(reports: Mapping[ActorName, Report]) -> int | None:
    return next((urlsplit(x.url).port for name, x in reports.items() if name.role == "gateway"), None)


def _free_port() -> int:
    """Chosen here, because a gateway that restarts must come back on the same port."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


class _Rollout:
    def __init__(
        self,
        actors: Actors,
        spec: ClusterSpec,
        wanted: Mapping[ActorName, ServerSpec],
        gateway_url: str,
        api_key: str | None,
        deadline: float,
        say: Callable[[str], None],
        room_seconds: float,
    ) -> None:
        self._actors, self._wanted, self._deadline, self._say = actors, wanted, deadline, say
        self._room_seconds = room_seconds  # a new actor that has not started by then needs an old one's place
        self._spec = spec
        self._health_url = f"{gateway_url}/health"
        self._headers = authorization(api_key)

    @property
    def surplus(self) -> list[ActorName]:
        return [name for name in self._actors.names if name not in self._wanted]

    def start(self, names: Sequence[ActorName]) -> None:
        for name in names:
            if name not in self._actors.names:
                self._say(f"Starting {name.label}")
                self._actors.start(self._wanted[name])
        progressed = time.monotonic()
        while unready := self._unready(names):
            self._give_up_on_failures(unready)
            if time.monotonic() > self._deadline:
                states = "; ".join(f"{name.label} is {_describe(x)}" for name, x in unready.items())
                raise ConfigError(f"{states}. They go on trying: see `truestep cluster status`, or --timeout")
            if any(report.state != "waiting" for report in unready.values()):
                progressed = time.monotonic()
            elif time.monotonic() - progressed > self._room_seconds:
                self._make_room()
                progressed = time.monotonic()
            time.sleep(POLL_SECONDS)

    def retire(self, names: Sequence[ActorName]) -> None:
        for name in names:
            self._say(f"Stopping {name.label}")
        _drain(self._actors, names)

    def _make_room(self) -> None:
        """Stop one old server, unless the new ones would not fit even then: the old are all that we have."""
        if not shortage(self._spec, self._actors.nodes()):
            self.retire(sorted(self.surplus, key=lambda name: (name.role == "gateway", -name.number))[:1])

    def _unready(self, names: Sequence[ActorName]) -> dict[ActorName, Report]:
        reports = self._actors.reports(POLL_SECONDS)
        serving = {name for name in names if reports[name].state == "serving"}
        joined = self._joined() if any(name.role != "gateway" for name in serving) else set()
        ready = {name for name in serving if name.role == "gateway" or reports[name].url in joined}
        return {name: reports[name] for name in names if name not in ready}

    def _joined(self) -> set[str]:
        with suppress(PeerError, AttributeError):
            health = fetch_blocking(self._health_url, ANSWER_SECONDS, self._headers).json()
            replicas = [replica for replica in health.get("replicas", ()) if replica["state"] == "live"]
            return {server["url"] for server in (*replicas, *health.get("encoders", ()))}
        return set()

    def _give_up_on_failures(self, unready: Mapping[ActorName, Report]) -> None:
        """A server that has never served has bad settings, which its twins share. Older servers stay."""
        for name, report in unready.items():
            if report.problem and not report.has_served:
                self._actors.stop([other for other in unready if other.digest == name.digest])
                raise ConfigError(f"{name.label} cannot start: {report.problem}")


def _describe(report: Report) -> str:
    if report.state == "waiting":
        return "waiting for a node with room"
    return "serving, but has not joined the gateway" if report.state == "serving" else report.state
