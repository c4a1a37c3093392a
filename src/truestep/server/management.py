"""The routes that need a model but do not run it: its tokenizer, and updates of adapters and weights."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, NotRequired, TypeVar

from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from truestep.engine.served import ServedModel
from truestep.errors import EngineStoppedError, InvalidRequestError
from truestep.server.bodies import Body, Ids, idle_values, must_be, option
from truestep.server.context import RequestContext
from truestep.server.fields import ModelField, PromptFields
from truestep.server.reference import READS, Routes
from truestep.server.replies import Lazy, doc

routes = Routes()

T = TypeVar("T")

# An update waits for running requests, so it must not take one of the threads that tokenise.
_UPDATES = ThreadPoolExecutor(4, "truestep-update")
_UPDATE_ERRORS = (400, 403, 413, 503)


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
    """The special tokens and the chat template. With several models, `?model=` names one."""
    tokenizer = context.tokenizer
    return {
        "eos_token": tokenizer.eos_token,
        "bos_token": tokenizer.bos_token,
        "pad_token": tokenizer.pad_token,
        "chat_template": tokenizer.chat_template,
    }


class LoadAdapterBody(Body):
    model: str | None = option(None, "With several models, the one that it applies to.")
    lora_name: str = option(..., "What requests give as `model` to use the adapter.")
    lora_path: str = option(..., "A PEFT LoRA adapter's folder, below `--update-root`.")
    load_inplace: bool = option(False, "Replace an adapter of this name.")


class UnloadAdapterBody(Body):
    harmless = frozenset({"lora_int_id"})

    lora_name: str = option(..., "The name that it was loaded under.")


class UpdateWeightsBody(Body):
    harmless = frozenset({"flush_cache"})
    unsupported = idle_values(load_format=("auto", "safetensors"), abort_all_requests=(False,))

    model: str | None = option(None, "With several models, the one to update.")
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


async def in_thread(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_UPDATES, work)


async def until_client_leaves(work: Callable[[Future[None]], object]) -> None:
    """If the client has gone, work that still waits for running calls is dropped."""
    left: Future[None] = Future()
    try:
        await in_thread(lambda: work(left))
    finally:
        left.set_result(None)


@routes.post("/v1/load_lora_adapter", errors=_UPDATE_ERRORS, guard=_update_root)
async def load_adapter(body: LoadAdapterBody, context: RequestContext) -> Update:
    """Load a PEFT LoRA adapter under a name, which requests then give as `model`."""
    if body.lora_name in ("", context.model_name, *context.model.aliases):
        raise InvalidRequestError("lora_name must not be empty, or the served model's name", "lora_name")
    if (other := context.lender.find(body.lora_name)) and other is not context.model:
        raise InvalidRequestError(f"lora_name already stands for the model {other.name}", "lora_name")
    root = _update_root(context)
    folder = _folder_below(root, body.lora_path, "lora_path")
    await in_thread(
        lambda: context.engine.updates.load_adapter(
            body.lora_name, folder, replace=body.load_inplace, root=root
        )
    )
    version = context.engine.adapter_digest(body.lora_name)
    return {"success": True, "lora_name": body.lora_name, "adapter_version": version}


@routes.post(
    "/v1/unload_lora_adapter", errors=(*_UPDATE_ERRORS, 404), guard=_update_root, named_by=("lora_name",)
)
async def unload_adapter(body: UnloadAdapterBody, context: RequestContext) -> Update:
    """Unload an adapter."""
    await in_thread(lambda: context.engine.updates.unload_adapter(body.lora_name))
    return {"success": True, "lora_name": body.lora_name}


@routes.post("/update_weights_from_disk", errors=(*_UPDATE_ERRORS, 429), guard=_update_root)
async def update_weights(body: UpdateWeightsBody, context: RequestContext) -> Update:
    """Replace the weights with those in a folder. If that fails, the old ones go on serving."""
    root = _update_root(context)
    folder = _folder_below(root, body.model_path, "model_path")
    asked = None if body.weight_version is None else str(body.weight_version)
    engine = context.engine
    await until_client_leaves(lambda left: engine.updates.update_weights(folder, asked, root, left))
    return replaced(engine)


def replaced(engine: ServedModel) -> Update:
    versions: Update = {"weights_version": engine.weights_version, "weights_id": engine.updates.weights_id}
    return {"success": True, "message": "the weights were replaced", **versions}


@routes.post("/reset_prefix_cache", errors=(503,), borrows=False)
async def reset_prefix_cache(context: RequestContext) -> Update:
    """Forget every loaded model's cached prompts. No reply changes by it, so it needs no `--update-root`."""
    return await _reset_each(context, ServedModel.reset_prefix_cache)


@routes.post("/reset_encoder_cache", errors=(503,), borrows=False)
async def reset_encoder_cache(context: RequestContext) -> Update:
    """Forget every loaded model's cached image embeddings. Encoder workers keep theirs."""
    return await _reset_each(context, _forget_images)


def _forget_images(engine: ServedModel) -> None:
    if images := engine.core.images:
        engine.core.between_steps(images.forget_all).result()


async def _reset_each(context: RequestContext, reset: Callable[[ServedModel], None]) -> Update:
    for model in context.lender.models:
        try:
            if engine := model.engine:
                await in_thread(partial(reset, engine))
        except EngineStoppedError:
            if model.stopped:  # else it has just been unloaded, with its cache
                raise
    return {"success": True}
