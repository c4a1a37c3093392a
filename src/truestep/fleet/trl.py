"""Makes TRL's trainers send their weights to truestep, as a stream.

TRL generates and scores over plain HTTP, which needs no change. But it insists that vLLM is installed, and it
sends weights only through vLLM's own NCCL communicator, from a GPU. Those two things are replaced here.
"""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import starmap
from typing import Any

from truestep.errors import CheckpointError, ConfigError, TruestepError
from truestep.named_tensors import Arrays, TensorSpec, as_array, as_arrays, stream_of, write_stream
from truestep.net.replies import HttpReply

Named = Iterable[tuple[str, Any]]
Metadata = Iterable[tuple[str, str, list[int]]]  # each tensor's name, type and shape

# The modules that refuse to run without vLLM, though with a server they would not use it.
_CHECKING = (
    "trl.generation.vllm_client",
    "trl.generation.vllm_generation",
    "trl.generation.weight_transfer",
    "trl.trainer.distillation_trainer",
    "trl.experimental.async_distillation.weight_transfer",
)
_TRANSFERS = ("trl.generation.weight_transfer", "trl.experimental.async_distillation.weight_transfer")


def patch_trl() -> None:
    """Call it before making a trainer that has `vllm_mode="server"`. vLLM need not be installed.

    The server needs `--weight-transfer stream`. If it has a key, set `TRUESTEP_API_KEY`.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # TRL warns whoever imports its experimental part
            modules = {name: import_module(name) for name in _CHECKING}
    except ImportError as error:
        raise ConfigError(f"patch_trl needs TRL 1.20 or later: {error}") from error
    for module in modules.values():  # only now, since a module that finds vLLM as it loads imports it
        module.is_vllm_available = _is_vllm_available  # type: ignore[attr-defined]
    _add_methods(modules["trl.generation.vllm_client"].VLLMClient, _StreamingClient)
    for name in _TRANSFERS:
        _add_methods(modules[name].WeightTransferClient, _StreamingTransfer)


def _is_vllm_available(min_version: str | None = None) -> bool:
    """No recent version is claimed, or TRL would hand the whole transfer to vLLM's own classes."""
    return min_version is None


def _add_methods(target: type, source: type) -> None:
    for name, method in vars(source).items():
        if callable(method):
            if not hasattr(target, name):
                raise ConfigError(f"patch_trl does not know this TRL: {target.__name__} has no {name}")
            setattr(target, name, method)


class _StreamingClient:
    """Methods of `VLLMClient`, which GRPO, RLOO and the distillation trainer use."""

    def _get(self: Any, url: str, **options: Any) -> Any:
        self.session.headers.update(_authorization())  # its constructor calls this before any keyed route
        return _checked(self.session.get(url, **options))

    def init_communicator(self: Any, device: object = None) -> None:
        _require_streams(self.base_url, self.get_server_info())

    @contextmanager
    def weight_update(self: Any) -> Iterator[None]:
        """The tensors that are given inside are copied, and sent together at the end."""
        gathered: Arrays = {}
        self.gathered = gathered
        try:
            yield
        finally:
            del self.gathered
        _send(self.base_url, stream_of(gathered))

    def update_named_params(self: Any, metadata: Metadata, named_params: Named) -> None:
        if hasattr(self, "gathered"):
            self.gathered |= as_arrays(named_params, copy=True)
        else:
            _send(self.base_url, _stream(metadata, named_params))


class _StreamingTransfer:
    """Methods of `WeightTransferClient`, which the asynchronous trainers use."""

    def init_weight_transfer(self: Any) -> None:
        self.vllm.wait_for_server_ready()
        _require_streams(self.vllm.server_url, self.vllm.get_server_info())

    def send_weights(self: Any, iterator: Named) -> None:
        info = self._weight_update_info
        metadata = zip(info["names"], info["dtype_names"], info["shapes"], strict=True)
        _send(self.vllm.server_url, _stream(metadata, iterator))


def _require_streams(url: str, server_info: dict[str, Any]) -> None:
    if server_info["weight_transfer_config"] is None:
        raise ConfigError(f"{url} takes no weights from memory: start it with --weight-transfer stream")


def _stream(metadata: Metadata, named: Named) -> Iterator[memoryview]:
    """One tensor at a time is in the host's memory, and shards are gathered only as their turn comes."""
    specs = list(starmap(TensorSpec.of, metadata))

    def arrays() -> Iterator[Any]:
        for spec, (name, tensor) in zip(specs, named, strict=True):
            if name != spec.name:
                raise CheckpointError(f"the trainer gave {name} in place of {spec.name}")
            yield as_array(name, tensor)

    return write_stream(specs, arrays())


def _send(url: str, chunks: Iterator[memoryview]) -> None:
    requests = import_module("requests")  # TRL's own. Its session would retry, with the stream spent
    headers = {"Content-Type": "application/octet-stream", **_authorization()}
    _checked(requests.post(f"{url}/update_weights_from_stream", data=chunks, headers=headers))


def _authorization() -> dict[str, str]:
    key = os.environ.get("TRUESTEP_API_KEY")
    return {"Authorization": f"Bearer {key}"} if key else {}


def _checked(response: Any) -> Any:
    reply = HttpReply(response.status_code, "application/json", response.content)
    if reply.status != 200:
        raise TruestepError(f"{response.url}: {reply}")
    return reply.json()
