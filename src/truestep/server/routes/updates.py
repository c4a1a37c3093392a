"""Changing adapters and weights while serving."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, TypeVar

from fastapi import APIRouter, Depends, HTTPException, Response

from truestep.errors import InvalidRequestError
from truestep.server.bodies import Body, JsonRoute, idle_values, must_be
from truestep.server.context import Context
from truestep.server.replies import JsonReply

router = APIRouter(route_class=JsonRoute)

T = TypeVar("T")

# An update waits for running requests, so it must not take one of the threads that tokenise.
_UPDATES = ThreadPoolExecutor(4, "truestep-update")


class LoadAdapterBody(Body):
    lora_name: str
    lora_path: str
    load_inplace: bool = False


class UnloadAdapterBody(Body):
    harmless = frozenset({"lora_int_id"})

    lora_name: str


class UpdateWeightsBody(Body):
    harmless = frozenset({"flush_cache"})
    unsupported = idle_values(load_format=("auto", "safetensors"), abort_all_requests=(False,))

    model_path: str
    weight_version: Annotated[str | int, must_be("a string or a whole number")] | None = None


async def _update_root(context: Context) -> Path:
    if context.settings.update_root is None:
        raise HTTPException(403, "updates are off: start the server with --update-root DIR")
    return Path(context.settings.update_root).resolve()


Root = Annotated[Path, Depends(_update_root)]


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


@router.post("/v1/load_lora_adapter")
async def load_adapter(body: LoadAdapterBody, context: Context, root: Root) -> Response:
    """Load a PEFT LoRA adapter under a name, which requests then give as `model`."""
    if body.lora_name in ("", context.model_name):
        raise InvalidRequestError("lora_name must not be empty, or the served model's name", "lora_name")
    folder = _folder_below(root, body.lora_path, "lora_path")
    await _in_thread(
        lambda: context.engine.updates.load_adapter(
            body.lora_name, folder, replace=body.load_inplace, root=root
        )
    )
    version = context.engine.adapter_digest(body.lora_name)
    return JsonReply({"success": True, "lora_name": body.lora_name, "adapter_version": version})


@router.post("/v1/unload_lora_adapter", dependencies=[Depends(_update_root)])
async def unload_adapter(body: UnloadAdapterBody, context: Context) -> Response:
    """Unload an adapter."""
    await _in_thread(lambda: context.engine.updates.unload_adapter(body.lora_name))
    return JsonReply({"success": True, "lora_name": body.lora_name})


@router.post("/update_weights_from_disk")
async def update_weights(body: UpdateWeightsBody, context: Context, root: Root) -> Response:
    """Replace the weights with those in a folder. If that fails, the old ones go on serving."""
    folder = _folder_below(root, body.model_path, "model_path")
    asked = None if body.weight_version is None else str(body.weight_version)
    engine = context.engine
    left: Future[None] = Future()
    try:
        await _in_thread(lambda: engine.updates.update_weights(folder, asked, root, left))
    finally:
        left.set_result(None)  # if the client has gone, an update that still waits is dropped
    versions = {"weights_version": engine.weights_version, "weights_id": engine.updates.weights_id}
    return JsonReply({"success": True, "message": "the weights were replaced", **versions})


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(context: Context) -> Response:
    """Forget cached prompts. No reply changes by it, so it needs no `--update-root`."""
    await _in_thread(context.engine.reset_prefix_cache)
    return JsonReply({"success": True})
