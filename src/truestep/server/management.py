"""The routes that do not run the model: status, the tokenizer, and updates of adapters and weights."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, NotRequired, TypeVar, cast

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from typing_extensions import TypedDict

from truestep.errors import EngineStoppedError, InvalidRequestError, UnknownModelError
from truestep.server.bodies import Body, Ids, idle_values, must_be, option
from truestep.server.context import RequestContext
from truestep.server.fields import ModelField, PromptFields
from truestep.server.reference import READS, Routes
from truestep.server.replies import Lazy, doc

routes = Routes()

T = TypeVar("T")

_STARTED = int(time.time())
# An update waits for running requests, so it must not take one of the threads that tokenise.
_UPDATES = ThreadPoolExecutor(4, "truestep-update")
_UPDATE_ERRORS = (400, 403, 413, 503)


class EncoderState(TypedDict):
    url: str
    live: bool
    in_flight: int
    problem: str | None


class Health(TypedDict):
    ok: bool
    model: str
    weights_version: str
    tokenizer_size: int
    tokenizer_sha256: str
    num_views: int | None
    view_order: list[str] | None
    encoders: NotRequired[Annotated[list[EncoderState], doc("With encoder workers.")]]
    pending_update: NotRequired[Annotated[dict[str, float], doc("`seconds_waited` and `calls_ahead`.")]]


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: Annotated[str | None, doc("For an adapter, the model that it applies to.")]
    task: NotRequired[Annotated[str | None, doc("What it does, such as `generate` or `embed`.")]]
    max_model_len: int
    weights_version: str
    updated: NotRequired[Annotated[float | None, doc("When an update last replaced it.")]]
    weights_id: NotRequired[Annotated[str | None, doc("The same on all replicas that took one update.")]]
    adapter_version: NotRequired[str | None]
    system_fingerprint: NotRequired[str | None]
    replicas: NotRequired[Annotated[int, doc("From a gateway: how many can serve it now.")]]
    alias_of: NotRequired[Annotated[list[str], doc("From a gateway.")]]


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]


@routes.get("/health", reply=Health, errors=(503,))
async def health(context: RequestContext) -> Response:
    """200 while the engine runs, 503 once it has stopped."""
    alive = context.engine.alive
    report: Health = {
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
        report["encoders"] = cast(list[EncoderState], encoders)
    if pending := context.engine.updates.pending:
        report["pending_update"] = pending
    return JSONResponse(report, 200 if alive else 503)


@routes.get("/metrics", reply=str)
async def metrics(context: RequestContext) -> Response:
    """The engine's metrics, for Prometheus."""
    return Response(generate_latest(context.engine.registry), media_type=CONTENT_TYPE_LATEST)


@routes.get("/v1/models", errors=(503,))
async def list_models(context: RequestContext) -> Models:
    """The served model, then its adapters."""
    if not context.engine.alive:
        raise EngineStoppedError("the engine has stopped")
    cards = []
    for adapter in (None, *context.engine.adapter_names):
        with suppress(UnknownModelError):  # it has just been unloaded
            cards.append(model_card(context, adapter))
    return {"object": "list", "data": cards}


@routes.get("/v1/models/{model:path}", errors=(404,))
async def get_model(model: str, context: RequestContext) -> Model:
    """One entry of `/v1/models`."""
    return model_card(context, context.adapter(model))


def model_card(context: RequestContext, adapter: str | None) -> Model:
    engine = context.engine
    return {
        "id": adapter or context.model_name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "truestep",
        "parent": context.model_name if adapter else None,
        "task": engine.config.task,
        "max_model_len": engine.max_model_len,
        "weights_version": engine.weights_version,
        # By these, a gateway tells who has missed an update, and who can finish another's stream.
        # The time is read first, so that it is never newer than the rest.
        "updated": engine.updates.updated_at.get(adapter),
        "weights_id": engine.updates.weights_id,
        "adapter_version": engine.adapter_digest(adapter) if adapter else None,
        "system_fingerprint": engine.fingerprint(adapter),
    }


class TokenizeBody(PromptFields, ModelField):
    prompt: str | None = option(None, "Text; or give `messages`.")
    return_token_strs: bool = option(False, "Add each token's text.")


class Tokens(TypedDict):
    tokens: Sequence[int]
    count: int
    max_model_len: int
    token_strs: NotRequired[Iterable[str]]


class DetokenizeBody(ModelField):
    tokens: Ids = option(..., "Token ids.")


class Detokenized(TypedDict):
    prompt: str


class TokenizerInfo(TypedDict):
    eos_token: str | None
    bos_token: str | None
    pad_token: str | None
    chat_template: str | None


@routes.post("/tokenize", errors=(*READS, 429))
async def tokenize(body: TokenizeBody, context: RequestContext) -> Tokens:
    """The ids of a text or a conversation, which may be longer than the context."""
    context.adapter(body.model)
    ids = (await body.make_prompt(context, any_length=True)).ids
    reply: Tokens = {"tokens": ids, "count": len(ids), "max_model_len": context.engine.max_model_len}
    if body.return_token_strs:
        reply["token_strs"] = Lazy(map(context.tokenizer.token_text, ids))
    return reply


@routes.post("/detokenize", errors=READS)
async def detokenize(body: DetokenizeBody, context: RequestContext) -> Detokenized:
    """The text of token ids, special tokens included."""
    context.adapter(body.model)
    size = context.engine.vocab_size

    def decode() -> str:
        for token in body.tokens:
            if not 0 <= token < size:
                raise InvalidRequestError(f"token id {token} is outside the vocabulary of {size}", "tokens")
        return context.tokenizer.decode(body.tokens)

    return {"prompt": await asyncio.to_thread(decode)}


@routes.get("/tokenizer_info")
async def tokenizer_info(context: RequestContext) -> TokenizerInfo:
    """The special tokens and the chat template."""
    tokenizer = context.tokenizer
    return {
        "eos_token": tokenizer.eos_token,
        "bos_token": tokenizer.bos_token,
        "pad_token": tokenizer.pad_token,
        "chat_template": tokenizer.chat_template,
    }


class LoadAdapterBody(Body):
    lora_name: str = option(..., "What requests give as `model` to use the adapter.")
    lora_path: str = option(..., "A PEFT LoRA adapter's folder, below `--update-root`.")
    load_inplace: bool = option(False, "Replace an adapter of this name.")


class UnloadAdapterBody(Body):
    harmless = frozenset({"lora_int_id"})

    lora_name: str = option(..., "The name that it was loaded under.")


class UpdateWeightsBody(Body):
    harmless = frozenset({"flush_cache"})
    unsupported = idle_values(load_format=("auto", "safetensors"), abort_all_requests=(False,))

    model_path: str = option(..., "A checkpoint's folder, below `--update-root`.")
    weight_version: Annotated[str | int, must_be("a string or a whole number")] | None = option(
        None, "What replies will give as `weights_version`. Default: a hash of the weights."
    )


class ReplicaOutcome(TypedDict):
    url: str
    success: bool
    problem: str | None


class Update(TypedDict, total=False):
    success: bool
    lora_name: str
    adapter_version: str
    message: str
    weights_version: str
    weights_id: str | None
    replicas: Annotated[list[ReplicaOutcome], doc("From a gateway: which replicas took the update.")]


def _update_root(context: RequestContext) -> Path:
    if context.settings.update_root is None:
        raise HTTPException(403, "updates are off: start the server with --update-root DIR")
    return Path(context.settings.update_root).resolve()


def _folder_below(root: Path, path: str, param: str) -> str:
    try:
        folder = (root / path).resolve()
        if folder.is_relative_to(root) and folder.is_dir():
            return str(folder)
    except (OSError, RuntimeError, ValueError):  # a name too long, a loop of links, a NUL
        pass
    # One message for every cause, so that it tells nothing about files outside the root.
    raise InvalidRequestError(f"{param} must be a folder below --update-root, links resolved", param)


async def _in_thread(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_UPDATES, work)


@routes.post("/v1/load_lora_adapter", errors=_UPDATE_ERRORS, guard=_update_root)
async def load_adapter(body: LoadAdapterBody, context: RequestContext) -> Update:
    """Load a PEFT LoRA adapter under a name, which requests then give as `model`."""
    if body.lora_name in ("", context.model_name):
        raise InvalidRequestError("lora_name must not be empty, or the served model's name", "lora_name")
    root = _update_root(context)
    folder = _folder_below(root, body.lora_path, "lora_path")
    await _in_thread(
        lambda: context.engine.updates.load_adapter(
            body.lora_name, folder, replace=body.load_inplace, root=root
        )
    )
    version = context.engine.adapter_digest(body.lora_name)
    return {"success": True, "lora_name": body.lora_name, "adapter_version": version}


@routes.post("/v1/unload_lora_adapter", errors=(*_UPDATE_ERRORS, 404), guard=_update_root)
async def unload_adapter(body: UnloadAdapterBody, context: RequestContext) -> Update:
    """Unload an adapter."""
    await _in_thread(lambda: context.engine.updates.unload_adapter(body.lora_name))
    return {"success": True, "lora_name": body.lora_name}


@routes.post("/update_weights_from_disk", errors=(*_UPDATE_ERRORS, 429), guard=_update_root)
async def update_weights(body: UpdateWeightsBody, context: RequestContext) -> Update:
    """Replace the weights with those in a folder. If that fails, the old ones go on serving."""
    root = _update_root(context)
    folder = _folder_below(root, body.model_path, "model_path")
    asked = None if body.weight_version is None else str(body.weight_version)
    engine = context.engine
    left: Future[None] = Future()
    try:
        await _in_thread(lambda: engine.updates.update_weights(folder, asked, root, left))
    finally:
        left.set_result(None)  # if the client has gone, an update that still waits is dropped
    versions: Update = {"weights_version": engine.weights_version, "weights_id": engine.updates.weights_id}
    return {"success": True, "message": "the weights were replaced", **versions}


@routes.post("/reset_prefix_cache", errors=(503,))
async def reset_prefix_cache(context: RequestContext) -> Update:
    """Forget cached prompts. No reply changes by it, so it needs no `--update-root`."""
    await _in_thread(context.engine.reset_prefix_cache)
    return {"success": True}
