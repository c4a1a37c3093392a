"""The routes that report on the server and its models. None of them loads one."""

import time
from collections.abc import Iterator
from typing import Annotated, Literal, NotRequired, cast

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import JSONResponse, Response
from typing_extensions import TypedDict

from truestep.engine.facts import Version
from truestep.engine.lending import HostedModel
from truestep.errors import EngineStoppedError, UnknownModelError
from truestep.net.ledger import UpdateReport
from truestep.server.context import RequestContext
from truestep.server.reference import Routes
from truestep.server.replies import doc

routes = Routes()

_STARTED = int(time.time())


class EncoderState(TypedDict):
    url: str
    live: bool
    in_flight: int
    problem: str | None


class ModelState(TypedDict):
    id: str
    task: str
    state: Literal["loaded", "unloaded", "asleep", "stopped"]


class Health(TypedDict):
    ok: bool
    model: Annotated[str, doc("Of several, this and the next fields are of the first that generates.")]
    weights_version: str
    tokenizer_size: int
    tokenizer_sha256: str
    num_views: int | None
    view_order: list[str] | None
    encoders: NotRequired[Annotated[list[EncoderState], doc("With encoder workers.")]]
    pending_update: NotRequired[Annotated[dict[str, float], doc("`seconds_waited` and `calls_ahead`.")]]
    is_paused: NotRequired[Annotated[bool, doc("While it is, requests wait for `/resume`.")]]
    is_sleeping: NotRequired[Annotated[bool, doc("While it is, requests are refused until `/wake_up`.")]]
    models: NotRequired[Annotated[list[ModelState], doc("With several models.")]]


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: Annotated[str | None, doc("For an adapter, the model that it applies to.")]
    task: NotRequired[Annotated[str | None, doc("What it does, such as `generate` or `embed`.")]]
    takes_images: NotRequired[bool]
    takes_messages: NotRequired[Annotated[bool, doc("Whether it has a chat template.")]]
    loaded: NotRequired[Annotated[bool, doc("If not, its next request waits while it loads.")]]
    max_model_len: int
    weights_version: str
    updated: NotRequired[Annotated[float | None, doc("When an update last replaced it.")]]
    weights_id: NotRequired[Annotated[str | None, doc("The same on all replicas that took one update.")]]
    adapter_version: NotRequired[str | None]
    system_fingerprint: NotRequired[str | None]
    updates: NotRequired[Annotated[UpdateReport, doc("For a gateway: the numbered updates that it knows.")]]
    replicas: NotRequired[Annotated[int, doc("From a gateway: how many can serve it now.")]]
    alias_of: NotRequired[Annotated[list[str], doc("For an alias, the models that it stands for.")]]


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]


@routes.get("/health", reply=Health, errors=(503,), borrows=False)
async def health(context: RequestContext) -> Response:
    """200 while any model can serve, 503 once all have stopped."""
    models = context.lender.models
    main = next((model for model in models if model.facts.task == "generate"), models[0])
    alive = not all(model.stopped for model in models)
    report: Health = {
        "ok": alive,
        "model": main.name,
        "weights_version": main.versions[None].weights_version,
        "tokenizer_size": main.facts.tokenizer_size,
        "tokenizer_sha256": main.facts.tokenizer_sha256,
        "num_views": context.settings.num_views,
        "view_order": context.settings.view_names or None,
    }
    if engine := main.engine:
        # Text is served without the workers, so their state is reported but decides nothing.
        if (encoders := engine.encoders) is not None:
            report["encoders"] = cast(list[EncoderState], encoders)
        if pending := engine.updates.pending:
            report["pending_update"] = pending
        if engine.sleeper.is_paused:
            report["is_paused"] = True
        if engine.sleeper.is_sleeping:
            report["is_sleeping"] = True
    if not context.lender.alone:
        report["models"] = list(map(_state, models))
    return JSONResponse(report, 200 if alive else 503)


def _state(model: HostedModel) -> ModelState:
    state: ModelState = {"id": model.name, "task": model.facts.task, "state": "unloaded"}
    if engine := model.engine:
        running: Literal["asleep", "loaded"] = "asleep" if engine.sleeper.is_sleeping else "loaded"
        state["state"] = "stopped" if model.stopped else running
    return state


@routes.get("/metrics", reply=str, borrows=False)
async def metrics(context: RequestContext) -> Response:
    """The metrics, for Prometheus. With several models, each one's have the label `model_name`."""
    return Response(generate_latest(context.lender.metrics), media_type=CONTENT_TYPE_LATEST)


@routes.get("/v1/models", errors=(503,), borrows=False)
async def list_models(context: RequestContext) -> Models:
    """Each served model, followed by its adapters and aliases."""
    listed = [card for model in serving(context) for card in _entries(model, context)]
    return {"object": "list", "data": listed}


@routes.get("/v1/models/{model:path}", errors=(404,), borrows=False)
async def get_model(model: str, context: RequestContext) -> Model:
    """One entry of `/v1/models`."""
    for card in _entries(context.lender.choose(model, None), context):
        if card["id"] == model:
            context.visit.notes["model"] = model
            return card
    raise UnknownModelError(f"the model {model!r:.200} is not served here: see /v1/models", "model")


def _entries(model: HostedModel, context: RequestContext) -> list[Model]:
    own, *others = cards(model)
    own["updates"] = context.ordering.report(model)
    return [own, *others]


def serving(context: RequestContext) -> list[HostedModel]:
    if models := [model for model in context.lender.models if not model.stopped]:
        return models
    raise EngineStoppedError("the engine has stopped")


def cards(model: HostedModel) -> Iterator[Model]:
    versions = model.versions
    for adapter, version in versions.items():
        yield _card(model, adapter or model.name, model.name if adapter else None, version)
    for alias in model.aliases:
        yield {**_card(model, alias, None, versions[None]), "alias_of": [model.name]}


def _card(model: HostedModel, name: str, parent: str | None, version: Version) -> Model:
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "truestep",
        "parent": parent,
        "task": model.facts.task,
        "takes_images": model.facts.takes_images,
        "takes_messages": bool(model.facts.chat_template) or model.facts.takes_images,
        "loaded": model.engine is not None,
        "max_model_len": model.facts.max_model_len,
        "weights_version": version.weights_version,
        "updated": version.updated,
        "weights_id": version.weights_id,
        "adapter_version": version.adapter_version,
        "system_fingerprint": version.system_fingerprint,
    }
