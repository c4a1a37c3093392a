"""Receiving weights by broadcast over torch.distributed, in the steps and the packing of vLLM's transfer.

The trainer is rank 0, and hosts a `TCPStore`. The server is one rank, however many GPUs it has. The group is
gloo's: vLLM's own NCCL communicator starts by exchanging pickles, which we do not read.
"""

import threading
from collections.abc import Iterator, Sequence
from datetime import timedelta
from importlib import import_module
from typing import Any

import numpy as np

from truestep.errors import CheckpointError, ConfigError, InvalidRequestError
from truestep.named_tensors import TYPES, Arrays, TensorSpec, check_size

PACKED_BUFFER_BYTES = 1 << 30  # vLLM's default, which both sides must share


class WeightTransfer:
    """The tensors wait in the host's memory until `finish`, so that an update is still atomic."""

    def __init__(self, max_bytes: int, timeout: float) -> None:
        self._max_bytes, self._timeout = max_bytes, timedelta(seconds=timeout)
        self._turn = threading.Lock()
        self._group: Any = None
        self._packed, self._buffer_bytes = False, PACKED_BUFFER_BYTES
        self._received: Arrays | None = None  # None outside an update, or once it has failed

    @property
    def has_group(self) -> bool:
        return self._group is not None

    def join(self, host: str, port: int, rank: int, size: int, packed: bool, buffer_bytes: int) -> None:
        """It returns once all the ranks have joined. The group replaces any earlier one."""
        try:
            distributed = import_module("torch.distributed")
        except ImportError as error:
            raise ConfigError("--weight-transfer gloo needs PyTorch, the extra named torch") from error
        with self._turn:
            self._group = self._received = None
            try:
                store = distributed.TCPStore(host, port, size, is_master=False, timeout=self._timeout)
                self._group = distributed.ProcessGroupGloo(store, rank, size, self._timeout)
            except (RuntimeError, ValueError) as error:
                raise InvalidRequestError(
                    f"cannot join the trainer's gloo group: {error!s:.300}", "init_info"
                ) from error
            self._packed, self._buffer_bytes = packed, buffer_bytes

    def start(self) -> None:
        with self._turn:
            if self._group is None:
                raise InvalidRequestError("there is no group: call /init_weight_transfer_engine first")
            self._received = {}

    def receive(self, specs: Sequence[TensorSpec], packed: bool | None, buffer_bytes: int | None) -> None:
        """After a failure the whole update is dropped, and so is the group, whose ranks are out of step."""
        with self._turn:
            group, received = self._group, self._take()
            self._group = None
            names = [*received, *(spec.name for spec in specs)]
            if len(set(names)) < len(names):
                raise InvalidRequestError("a tensor is sent twice in one update", "update_info")
            earlier = [TensorSpec.of(name, x.dtype, x.shape) for name, x in received.items()]
            check_size([*earlier, *specs], self._max_bytes)
            is_packed = self._packed if packed is None else packed
            for pack in _packs(specs, (buffer_bytes or self._buffer_bytes) if is_packed else 0):
                received |= _receive_pack(group, pack)
            self._group, self._received = group, received

    def finish(self) -> Arrays:
        with self._turn:
            return self._take()

    def _take(self) -> Arrays:
        received, self._received = self._received, None
        if received is None:
            raise InvalidRequestError("no update is in progress: it failed, or lacks /start_weight_update")
        return received


def _packs(specs: Sequence[TensorSpec], buffer_bytes: int) -> Iterator[list[TensorSpec]]:
    """The tensors of each broadcast. One ends with the tensor that takes it over the buffer's size."""
    pack, size = [], 0
    for spec in specs:
        pack.append(spec)
        size += spec.nbytes
        if size > buffer_bytes:
            yield pack
            pack, size = [], 0
    if pack:
        yield pack


def _receive_pack(group: Any, pack: list[TensorSpec]) -> Arrays:
    import torch

    sizes = [spec.nbytes for spec in pack]
    data = np.empty(sum(sizes), np.uint8)
    try:
        group.broadcast(torch.from_numpy(data), 0).wait()
    except RuntimeError as error:
        raise CheckpointError(f"the broadcast of {pack[0].name:.200} failed: {error!s:.300}") from error
    parts = np.split(data, np.cumsum(sizes[:-1], dtype=np.int64))
    return {x.name: part.view(TYPES[x.code]).reshape(x.shape) for x, part in zip(pack, parts, strict=True)}
