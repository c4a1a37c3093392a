"""A trainer's control of the server: weights from memory, pausing and sleeping. Most routes are vLLM's."""

import asyncio
from contextlib import closing
from typing import Annotated, Any, Literal
from weakref import WeakKeyDictionary

from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from typing_extensions import TypedDict

from truestep.engine.pausing import PauseMode
from truestep.engine.served import ServedModel
from truestep.engine.weight_transfer import PACKED_BUFFER_BYTES
from truestep.errors import InvalidRequestError
from truestep.named_tensors import MAX_HEADER_BYTES, Arrays, Arrival, StreamMemory, StreamReader, TensorSpec
from truestep.server.bodies import FAIL_FAST, Body, IdLists, Texts, idle_values, option
from truestep.server.context import RequestContext
from truestep.server.management import Update, in_thread, replaced, until_client_leaves
from truestep.server.middleware import refuse_other_pages
from truestep.server.reference import Routes
from truestep.server.replies import doc
from truestep.server.uploads import body_pieces
from truestep.version import version

routes = Routes()

_ERRORS = (400, 403, 404, 429, 503)
_UNLIMITED_ADAPTERS = 1 << 20
# A stream waits in memory until it has been loaded, so each model reads one at a time.
_UPLOADING: WeakKeyDictionary[ServedModel, asyncio.Lock] = WeakKeyDictionary()
_STREAM_MEMORY: WeakKeyDictionary[ServedModel, StreamMemory] = WeakKeyDictionary()


def _allows_control(context: RequestContext) -> None:
    if not context.settings.takes_updates:
        raise HTTPException(403, "this is off: start the server with --weight-transfer or --update-root")
    refuse_other_pages(context.scope, context.settings)


def _allows_streams(context: RequestContext) -> None:
    if context.settings.weight_transfer is None:
        raise HTTPException(403, "streams are off: start the server with --weight-transfer stream")
    refuse_other_pages(context.scope, context.settings)


def _allows_gloo(context: RequestContext) -> None:
    if context.settings.weight_transfer != "gloo":
        raise HTTPException(
            403,
            "broadcasts are off: start the server with --weight-transfer gloo. vLLM's NCCL transfer is not "
            "supported: with TRL, call truestep.patch_trl() first",
        )
    refuse_other_pages(context.scope, context.settings)


async def _update(
    engine: ServedModel, arrays: Arrays, label: str | None, arrival: Arrival | None = None
) -> Update:
    try:
        await until_client_leaves(
            lambda left: engine.updates.update_weights(arrays, label, None, left, arrival)
        )
    finally:
        arrays.clear()  # or an error's traceback would hold them
    return replaced(engine)


class StreamQuery(BaseModel):
    weight_version: str | None = option(
        None, "What replies will give as `weights_version`. Default: a hash of the weights."
    )


@routes.post("/update_weights_from_stream", errors=(*_ERRORS, 413), guard=_allows_streams)
async def update_from_stream(request: Request, query: StreamQuery, context: RequestContext) -> Update:
    """Replace the weights with the safetensors file in the body. If that fails, nothing changes."""
    engine = context.engine
    async with _UPLOADING.setdefault(engine, asyncio.Lock()):
        reader = StreamReader(engine.updates.max_bytes, _STREAM_MEMORY.setdefault(engine, StreamMemory()))
        most, timeout = engine.updates.max_bytes + MAX_HEADER_BYTES, context.settings.read_timeout
        loading: asyncio.Task[Update] | None = None  # it starts with the header, and follows the stream
        try:
            with closing(reader):
                async for chunk in body_pieces(request, most, timeout, "the served model in float32"):
                    reader.feed(chunk)
                    if loading is None and (arrays := reader.arrays) is not None:
                        loading = asyncio.create_task(
                            _update(engine, arrays, query.weight_version, reader.wait_for)
                        )
                reader.finish()
        except BaseException:
            if loading:  # it fails too, and the stream's own error says more
                await asyncio.gather(loading, return_exceptions=True)
            raise
        assert loading
        return await loading


class PauseQuery(BaseModel):
    mode: PauseMode = option(
        "abort", "Running calls fail, or are waited for, or with `keep` run on while this returns at once."
    )
    wait_for_inflight_requests: bool = option(False, "The same as `mode=wait`.")
    clear_cache: bool = option(True, "Forget cached prompts, unless the mode is `keep`.")


class SleepQuery(BaseModel):
    level: int = option(1, "0 pauses, 1 gives up the cache and a GPU's weights, and 2 all the weights.")
    mode: PauseMode = option("abort", "Running calls fail with `abort`, and are otherwise waited for.")


class WakeQuery(BaseModel):
    tags: list[str] = option((), "`weights`, `kv_cache` or `scheduling`; it may be repeated. Default: all.")


class PauseStatus(TypedDict):
    status: Literal["paused", "resumed"]


class IsPaused(TypedDict):
    is_paused: bool


class IsSleeping(TypedDict):
    is_sleeping: bool


@routes.post("/pause", errors=_ERRORS, guard=_allows_control)
async def pause(query: PauseQuery, context: RequestContext) -> PauseStatus:
    """Make new requests wait until `/resume`. Updates go through meanwhile."""
    engine, mode = context.engine, "wait" if query.wait_for_inflight_requests else query.mode
    await until_client_leaves(lambda left: engine.sleeper.pause(mode, left))
    if query.clear_cache and mode != "keep":
        await in_thread(engine.reset_prefix_cache)
    return {"status": "paused"}


@routes.post("/resume", errors=_ERRORS, guard=_allows_control)
async def resume(context: RequestContext) -> PauseStatus:
    """End a pause."""
    await in_thread(context.engine.sleeper.resume)
    return {"status": "resumed"}


@routes.get("/is_paused", errors=(404,))
async def is_paused(context: RequestContext) -> IsPaused:
    """Whether new requests wait for `/resume`."""
    return {"is_paused": context.engine.sleeper.is_paused}


@routes.post("/sleep", errors=_ERRORS, guard=_allows_control)
async def sleep(query: SleepQuery, context: RequestContext) -> IsSleeping:
    """Give memory back to the system. Until `/wake_up`, requests that would run the model are a 503."""
    sleeper = context.engine.sleeper
    await until_client_leaves(lambda left: sleeper.sleep(query.level, query.mode, left))
    if query.level and (memory := _STREAM_MEMORY.get(context.engine)):
        memory.release()
    return {"is_sleeping": sleeper.is_sleeping}


@routes.post("/wake_up", errors=_ERRORS, guard=_allows_control)
async def wake_up(query: WakeQuery, context: RequestContext) -> IsSleeping:
    """Serve again, once every tag has been woken. If the weights cannot be had, the model stays asleep."""
    sleeper = context.engine.sleeper
    await in_thread(lambda: sleeper.wake_up(query.tags))
    return {"is_sleeping": sleeper.is_sleeping}


@routes.get("/is_sleeping", errors=(404,))
async def is_sleeping(context: RequestContext) -> IsSleeping:
    """Whether any tag is yet to be woken."""
    return {"is_sleeping": context.engine.sleeper.is_sleeping}


class ServerInfo(TypedDict):
    vllm_config: Annotated[dict[str, dict[str, Any] | None], doc("What trainers read, under vLLM's names.")]


class PackageVersion(TypedDict):
    version: str


class WorldSize(TypedDict):
    world_size: Annotated[int, doc("Always 1: the first process hands the weights to its other ranks.")]


@routes.get("/server_info", errors=(404,))
async def server_info(context: RequestContext) -> ServerInfo:
    """The settings that a trainer adapts to."""
    config, settings = context.engine.loader.config, context.settings
    adapters = {"max_lora_rank": config.limits.max_lora_rank, "max_loras": _UNLIMITED_ADAPTERS}
    transfer = {"backend": settings.weight_transfer}
    return {
        "vllm_config": {
            "model_config": {
                "served_model_name": context.model_name,
                "dtype": f"torch.{config.dtype}",
                # Trainers refuse a server that cannot take plain weights, and --quantization can.
                "quantization": context.engine.updates.stored_quantization or None,
                "max_model_len": context.engine.max_model_len,
                "max_logprobs": config.limits.max_logprobs,
                "logprobs_mode": "raw_logprobs",
                "return_sampling_mask": False,
            },
            "parallel_config": {"tensor_parallel_size": config.tensor_parallel_size, "data_parallel_size": 1},
            "lora_config": adapters if settings.update_root else None,
            "weight_transfer_config": transfer if settings.weight_transfer else None,
        }
    }


@routes.get("/version", borrows=False)
async def package_version(context: RequestContext) -> PackageVersion:
    """truestep's version."""
    return {"version": version()}


@routes.get("/get_world_size", borrows=False)
async def world_size(context: RequestContext) -> WorldSize:
    """The ranks that the server adds to a trainer's group."""
    return {"world_size": 1}


class InitInfo(Body):
    harmless = frozenset({"packed_num_buffers"})

    master_address: str = option(..., "The host of the trainer's `TCPStore`.")
    master_port: Annotated[int, Field(ge=1, le=65535)] = option(..., "Its port.")
    rank_offset: Annotated[int, Field(ge=1)] = option(..., "The server's rank. The trainer's is 0.")
    world_size: Annotated[int, Field(ge=2, le=1 << 16)] = option(..., "The trainer, and all the servers.")
    packed: bool = option(False, "Each broadcast holds the bytes of several tensors.")
    packed_buffer_size_bytes: Annotated[int, Field(ge=1)] = option(
        PACKED_BUFFER_BYTES, "A broadcast ends with the tensor that takes it over this size."
    )


class InitTransferBody(Body):
    init_info: InitInfo = option(..., "The group to join.")


class UpdateInfo(Body):
    harmless = frozenset({"packed_num_buffers"})
    unsupported = idle_values(is_checkpoint_format=(True,))

    names: Texts = option(..., "The tensors, in the order of their broadcasts.")
    dtype_names: Texts = option(..., "Their types, such as `bfloat16`.")
    shapes: Annotated[IdLists, FAIL_FAST] = option(..., "Their shapes.")
    packed: bool | None = option(None, "Default: as in `init_info`.")
    packed_buffer_size_bytes: Annotated[int, Field(ge=1)] | None = option(None, "Default: as in `init_info`.")


class TransferBody(Body):
    update_info: UpdateInfo = option(..., "What the trainer is broadcasting.")


class TransferStatus(TypedDict):
    message: str


@routes.post("/init_weight_transfer_engine", errors=(*_ERRORS, 413), guard=_allows_gloo)
async def init_transfer(body: InitTransferBody, context: RequestContext) -> TransferStatus:
    """Join a trainer's gloo group."""
    info = body.init_info
    if info.rank_offset >= info.world_size:
        raise InvalidRequestError("rank_offset must be below world_size", "init_info.rank_offset")
    await in_thread(
        lambda: context.engine.updates.transfer.join(
            info.master_address,
            info.master_port,
            info.rank_offset,
            info.world_size,
            info.packed,
            info.packed_buffer_size_bytes,
        )
    )
    return {"message": "the group was joined"}


@routes.post("/start_weight_update", errors=_ERRORS, guard=_allows_gloo)
async def start_transfer(context: RequestContext) -> TransferStatus:
    """Begin an update by broadcast. One that was not finished is dropped."""
    await in_thread(context.engine.updates.transfer.start)
    return {"message": "the update has started"}


@routes.post("/update_weights", errors=(*_ERRORS, 413), guard=_allows_gloo)
async def receive_weights(body: TransferBody, context: RequestContext) -> TransferStatus:
    """Receive tensors that the trainer broadcasts. They are served from `/finish_weight_update` on."""
    info, transfer = body.update_info, context.engine.updates.transfer
    if not len(info.names) == len(info.dtype_names) == len(info.shapes):
        raise InvalidRequestError("names, dtype_names and shapes must be equally long", "update_info")
    specs = list(map(TensorSpec.of, info.names, info.dtype_names, info.shapes))
    await in_thread(lambda: transfer.receive(specs, info.packed, info.packed_buffer_size_bytes))
    return {"message": "the tensors were received"}


@routes.post("/finish_weight_update", errors=_ERRORS, guard=_allows_gloo)
async def finish_transfer(query: StreamQuery, context: RequestContext) -> Update:
    """Replace the weights with those received. If that fails, the old ones go on serving."""
    arrays = await in_thread(context.engine.updates.transfer.finish)
    return await _update(context.engine, arrays, query.weight_version)
