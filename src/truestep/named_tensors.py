"""A trainer's tensors as numpy arrays, and as a safetensors stream. PyTorch is never imported.

The safetensors library writes and reads only whole files, which would take another copy of the model.
"""

import json
import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from truestep.errors import CheckpointError

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
Arrays = dict[str, NDArray[Any]]
Arrival = Callable[[str | None], None]  # as `StreamReader.wait_for`

# By their names in safetensors, in the order in which it stores them.
TYPES: dict[str, np.dtype[Any]] = {
    "I64": np.dtype(np.int64),
    "F32": np.dtype(np.float32),
    "I32": np.dtype(np.int32),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
}
_CODES = {dtype.name: code for code, dtype in TYPES.items()}

TIED_HEAD = "lm_head.weight"
MAX_HEADER_BYTES = 32 << 20  # about 250,000 tensors
_LENGTH_BYTES = 8
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class TensorSpec:
    name: str
    code: str  # a key of TYPES
    shape: tuple[int, ...]

    @classmethod
    def of(cls, name: str, dtype: object, shape: Iterable[int]) -> Self:
        """`dtype` is numpy's or PyTorch's, or its name."""
        type_name = str(dtype).removeprefix("torch.")
        if type_name not in _CODES:
            raise CheckpointError(
                f"{name:.200} has type {type_name:.40}; weights are float32, bfloat16 or float16"
            )
        return cls(name, _CODES[type_name], tuple(shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * TYPES[self.code].itemsize


def as_array(name: str, tensor: Any) -> NDArray[Any]:
    """It shares the tensor's memory, if that is contiguous and on the host."""
    if not isinstance(tensor, np.ndarray) and not hasattr(tensor, "detach"):
        raise CheckpointError(f"{name:.200} is a {type(tensor).__name__}, not a numpy or PyTorch tensor")
    spec = TensorSpec.of(name, tensor.dtype, tensor.shape)
    if isinstance(tensor, np.ndarray):
        return np.asarray(tensor, order="C")
    import torch  # the caller has loaded it

    try:
        flat = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    except (RuntimeError, TypeError) as error:  # a shard, a sparse tensor, or one on the meta device
        raise CheckpointError(f"the values of {name:.200} cannot be read: {error}") from error
    return np.asarray(flat.view(TYPES[spec.code]).reshape(spec.shape))


def as_arrays(weights: NamedTensors, copy: bool = False) -> Arrays:
    """An iterator's tensors are always copied: it may reuse their memory, as a gather of shards does."""
    if not isinstance(weights, Iterable):
        raise CheckpointError(f"weights are a folder's path or named tensors, not {type(weights).__name__}")
    is_iterator = not isinstance(weights, Collection)
    arrays: Arrays = {}
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise CheckpointError("each tensor needs its name: give a mapping, or pairs of name and tensor")
        name, tensor = pair
        if name in arrays:
            raise CheckpointError(f"{name:.200} is given twice")
        array = as_array(name, tensor)
        arrays[name] = array.copy() if is_iterator else array
    # A state_dict has a tied head under both its names, and a saved model only as the table.
    head = arrays.get(TIED_HEAD)
    if head is not None and any(name != TIED_HEAD and _same_memory(x, head) for name, x in arrays.items()):
        del arrays[TIED_HEAD]
    if copy and not is_iterator:  # only now, since copies would hide the tie
        return {name: array.copy() for name, array in arrays.items()}
    return arrays


def _same_memory(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return first.shape == second.shape and first.ctypes.data == second.ctypes.data


def saved_order(arrays: Arrays) -> list[TensorSpec]:
    """As in the file that transformers would save."""
    return sorted(_specs_of(arrays), key=lambda spec: (_place_of_type(spec), spec.name))


def _specs_of(arrays: Arrays) -> list[TensorSpec]:
    return [TensorSpec.of(name, array.dtype, array.shape) for name, array in arrays.items()]


def _place_of_type(spec: TensorSpec) -> int:
    return list(TYPES).index(spec.code)


def header(specs: Iterable[TensorSpec]) -> bytes:
    """With its length in front. For tensors in `saved_order`, it is what transformers would write."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for spec in specs:
        span = [offset, offset + spec.nbytes]
        entries[spec.name] = {"dtype": spec.code, "shape": spec.shape, "data_offsets": span}
        offset += spec.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def raw_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def write_stream(specs: Iterable[TensorSpec], arrays: Iterable[NDArray[Any]]) -> Iterator[memoryview]:
    """A safetensors file in chunks. Each array is asked for only once the last has been taken."""
    specs = list(specs)
    yield memoryview(header(specs))
    for spec, array in zip(specs, arrays, strict=True):
        if array.shape != spec.shape:
            raise CheckpointError(f"{spec.name} has shape {list(array.shape)}, not {list(spec.shape)}")
        data = raw_bytes(array.astype(TYPES[spec.code], copy=False)).data
        for start in range(0, len(data), _CHUNK_BYTES):
            yield data[start : start + _CHUNK_BYTES]


def stream_of(arrays: Arrays) -> Iterator[memoryview]:
    """Within a type they stay in the order given. A model's own lets a server load them as they arrive."""
    specs = sorted(_specs_of(arrays), key=_place_of_type)
    return write_stream(specs, (arrays[spec.name] for spec in specs))


class StreamMemory:
    """A buffer for one stream after another, since faulting in new pages can take longer than loading them.

    Between streams, the system may take its pages back whenever it needs them.
    """

    def __init__(self) -> None:
        self._spare: mmap.mmap | None = None

    def take(self, size: int) -> NDArray[np.uint8]:
        """Its pages are used again only once it and all its views have gone."""
        pages, self._spare = self._spare, None
        if pages is None or len(pages) < size:
            pages = mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE)
            _advise(pages, "MADV_HUGEPAGE")
        buffer = np.frombuffer(pages, np.uint8, size)
        weakref.finalize(buffer, self._keep, pages)
        return buffer

    def release(self) -> None:
        self._spare = None

    def _keep(self, pages: mmap.mmap) -> None:
        if _advise(pages, "MADV_FREE"):
            self._spare = pages


def _advise(pages: mmap.mmap, advice: str) -> bool:
    """False if this system does not know the advice."""
    try:
        pages.madvise(getattr(mmap, advice))
    except (AttributeError, OSError):
        return False
    return True


class StreamReader:
    """Takes a safetensors file in chunks. It is refused as soon as its header shows a fault.

    Other threads may use the tensors while the rest arrive, after `wait_for`.
    """

    def __init__(self, max_bytes: int, memory: StreamMemory) -> None:
        self._max_bytes, self._memory = max_bytes, memory
        self._head = bytearray()
        self._arrays: Arrays | None = None
        self._unfilled: deque[tuple[str, memoryview]] = deque()
        self._changed = threading.Condition()
        self._arrived: set[str | None] = set()
        self._closed = False

    @property
    def arrays(self) -> Arrays | None:
        """Known from the header on, before they are filled."""
        return self._arrays

    def wait_for(self, name: str | None) -> None:
        """Until this tensor has arrived, or for None, until the stream has ended as it should."""
        with self._changed:
            self._changed.wait_for(lambda: name in self._arrived or self._closed)
            if name not in self._arrived:
                raise CheckpointError("the stream has failed")

    def close(self) -> None:
        """No more will come."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def feed(self, chunk: bytes) -> None:
        data = memoryview(chunk)
        if self._arrays is None:
            data = self._read_header(data)
        while data:
            if not self._unfilled:
                raise CheckpointError("the stream goes on after the last tensor in its header")
            name, room = self._unfilled.popleft()
            count = min(len(data), len(room))
            room[:count], data = data[:count], data[count:]
            if count < len(room):
                self._unfilled.appendleft((name, room[count:]))
            else:
                self._announce(name)

    def finish(self) -> Arrays:
        if self._arrays is None:
            raise CheckpointError("the stream is cut short: it ends inside its header")
        if self._unfilled:
            raise CheckpointError(f"the stream is cut short: it ends in {self._unfilled[0][0]:.200}")
        self._announce(None)
        return self._arrays

    def _announce(self, name: str | None) -> None:
        with self._changed:
            self._arrived.add(name)
            self._changed.notify_all()

    def _read_header(self, data: memoryview) -> memoryview:
        """Returns what follows the header."""
        self._head += data
        if len(self._head) < _LENGTH_BYTES:
            return data[:0]
        length = int.from_bytes(self._head[:_LENGTH_BYTES], "little")
        if length > MAX_HEADER_BYTES:
            raise CheckpointError(f"the stream is not safetensors: its header would have {length:,} bytes")
        if len(self._head) < (end := _LENGTH_BYTES + length):
            return data[:0]
        specs = _parse_header(self._head[_LENGTH_BYTES:end])
        check_size(specs, self._max_bytes)
        self._arrays = _allocate(specs, self._memory)
        self._unfilled.extend((name, raw_bytes(array).data) for name, array in self._arrays.items())
        return memoryview(self._head)[end:]


def _allocate(specs: list[TensorSpec], memory: StreamMemory) -> Arrays:
    starts = list(accumulate((spec.nbytes + -spec.nbytes % 64 for spec in specs), initial=0))
    buffer = memory.take(starts[-1])
    return {
        spec.name: buffer[start : start + spec.nbytes].view(TYPES[spec.code]).reshape(spec.shape)
        for spec, start in zip(specs, starts, strict=False)
    }


def check_size(specs: Collection[TensorSpec], max_bytes: int) -> None:
    """Before memory is taken for them."""
    for spec in specs:
        if len(spec.shape) > 8 or not all(type(size) is int and size > 0 for size in spec.shape):
            raise CheckpointError(f"{spec.name:.200} has a bad shape")
    if (total := sum(spec.nbytes for spec in specs)) > max_bytes:
        raise CheckpointError(f"the tensors have {total:,} bytes, but the model in float32 has {max_bytes:,}")


def _parse_header(text: bytearray) -> list[TensorSpec]:
    """In the order of their bytes."""
    specs, offset = [], 0
    try:
        entries = json.loads(text)
        entries.pop("__metadata__", None)
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in TYPES:
                raise ValueError(f"{name} has type {entry['dtype']}; weights are F32, BF16 or F16")
            spec = TensorSpec(name, entry["dtype"], tuple(entry["shape"]))
            if len(spec.shape) > 8 or not all(type(size) is int for size in spec.shape):
                raise ValueError(f"{name} has a bad shape")
            if entry["data_offsets"] != [offset, offset + spec.nbytes]:
                raise ValueError(f"the offsets of {name} do not fit its shape, or the tensor before it")
            specs.append(spec)
            offset += spec.nbytes
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"the stream's header is not valid safetensors: {error!s:.300}") from error
    return specs
