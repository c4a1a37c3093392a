"""What is being served, and how it is doing."""

import time
from contextlib import suppress

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from truestep.errors import EngineStoppedError, UnknownModelError
from truestep.server.context import Context, RequestContext
from truestep.server.replies import Json, JsonReply

router = APIRouter()

_STARTED = int(time.time())


@router.get("/health")
async def health(context: Context) -> Response:
    """200 while the engine runs, 503 once it has stopped."""
    alive = context.engine.alive
    report: Json = {
        "ok": alive,
        "model": context.model_name,
        "weights_version": context.engine.weights_version,
        "tokenizer_size": context.tokenizer.size,
        "tokenizer_sha256": context.tokenizer.fingerprint,
        "num_views": context.settings.num_views,
        "view_order": context.settings.view_names or None,
    }
    # Text is served without the workers, so their state is reported but decides nothing.
    if (encoders := context.engine.encoders) is not None:
        report["encoders"] = encoders
    if pending := context.engine.updates.pending:
        report["pending_update"] = pending
    return JSONResponse(report, 200 if alive else 503)


@router.get("/metrics")
async def metrics(context: Context) -> Response:
    """The engine's metrics, for Prometheus."""
    return Response(generate_latest(context.engine.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def list_models(context: Context) -> Response:
    """The served model, then its adapters."""
    if not context.engine.alive:
        raise EngineStoppedError("the engine has stopped")
    cards = []
    for adapter in (None, *context.engine.adapter_names):
        with suppress(UnknownModelError):  # it has just been unloaded
            cards.append(_card(context, adapter))
    return JsonReply({"object": "list", "data": cards})


@router.get("/v1/models/{model:path}")
async def get_model(model: str, context: Context) -> Response:
    """One entry of `/v1/models`."""
    return JsonReply(_card(context, context.adapter(model)))


def _card(context: RequestContext, adapter: str | None) -> Json:
    engine = context.engine
    return {
        "id": adapter or context.model_name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "truestep",
        "parent": context.model_name if adapter else None,
        "max_model_len": engine.max_model_len,
        "weights_version": engine.weights_version,
        # By these, a gateway tells who has missed an update, and who can finish another's stream.
        "updated": engine.updates.updated_at.get(
            adapter
        ),  # read first, so that it is never newer than the rest
        "weights_id": engine.updates.weights_id,
        "adapter_version": engine.adapter_digest(adapter) if adapter else None,
        "system_fingerprint": engine.fingerprint(adapter),
    }
