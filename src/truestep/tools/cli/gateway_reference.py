"""A gateway's OpenAPI document. It is here because nothing lower may import both the routes and the fleet."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, create_model

from truestep.fleet.joining import JOIN_PATH, LEAVE_PATH, Heartbeat, Welcome
from truestep.fleet.requests import ROUTES
from truestep.fleet.updates import UPDATE_PATHS
from truestep.server.reference import Operation


class Documented(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class ReplicaHealth(Documented):
    url: str
    state: Literal["starting", "live", "slow", "failing", "down"]
    problem: str | None
    models: list[str]
    missed_updates: list[str]
    """Models and adapters that it is not sent requests for, since it lacks their last update."""
    update_problem: str | None
    """Why it could not be brought up to date."""
    native: bool
    """Whether it is a truestep server."""
    joined: bool
    """Whether it joined, rather than being listed."""
    in_flight: int
    seconds_per_token: float | None


class EncoderHealth(Documented):
    url: str
    model: str
    state: Literal["live"]


class FleetHealth(Documented):
    ok: bool
    gateway: Literal[True]
    live_replicas: int
    live_encoders: int
    models: list[str] = Field(default_factory=list)
    """This and the lists below need the key, if there is one."""
    replicas: list[ReplicaHealth] = Field(default_factory=list)
    encoders: list[EncoderHealth] = Field(default_factory=list)


class Nothing(Documented):
    pass


_OWN = [
    Operation(
        method="GET",
        path="/health",
        description="200 while any replica can serve, and the state of each.",
        reply=FleetHealth,
        errors=(503,),
    ),
    Operation(
        method="GET",
        path="/metrics",
        description="The gateway's metrics, and each replica's with the label `backend`, for Prometheus.",
        reply=str,
    ),
    Operation(
        path=JOIN_PATH,
        description="Join the fleet, or stay in it. A server started with `--register` sends this.",
        body=Heartbeat,
        reply=Welcome,
        errors=(400, 403),
    ),
    Operation(
        path=LEAVE_PATH, description="Leave the fleet.", body=Heartbeat, reply=Nothing, errors=(400, 403)
    ),
]


def gateway_operations() -> list[Operation]:
    from truestep.server.app import server_operations  # brings in the engine, which a gateway seldom needs

    relayed = {*ROUTES, *UPDATE_PATHS}
    alike = ("/v1/models", "/v1/responses/", "/api/tags", "/api/ps", "/api/version")
    theirs = server_operations()
    return [
        *(_as_relayed(operation) for operation in theirs if operation.path in relayed),
        *(operation for operation in theirs if operation.path.startswith(alike)),
        *_OWN,
    ]


def _as_relayed(operation: Operation) -> Operation:
    """The gateway picks replicas by `model`, whether or not their route has that field."""
    body = operation.body
    if body and "model" not in body.model_fields:
        body = create_model(body.__name__, __base__=body, model=(str | None, None))
    errors = {*operation.errors, 400, 404, 503} - {409}  # it resumes streams itself
    return replace(operation, body=body, errors=errors)
