"""What the parent and its workers tell each other: JSON, followed by the bytes of its arrays.

Nothing is pickled. A worker turns each reference, such as `Held`, into the thing that it names.
"""

import json
import os
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from io import BufferedIOBase
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from truestep import config, scores
from truestep.backends import batch, cache, graph, protocol, quantized
from truestep.backends.formats import Bytes
from truestep.backends.quantized import Quantized
from truestep.scores import Floats


@dataclass(frozen=True)
class WorkerCommand:
    method: str  # of `Rank`, or of its back end
    arguments: Sequence[Any]
    keep_as: int | None  # the result stays with the worker, under this number
    dropped: Sequence[int]  # numbers that will not be used again


@dataclass(frozen=True)
class FailureReply:
    kind: str
    message: str


@dataclass(frozen=True)
class Held:
    """A matrix, cache or program that every worker keeps its share of."""

    number: int


@dataclass(frozen=True, eq=False)
class Piece:
    """Rows of a matrix that have one format."""

    name: str
    shape: tuple[int, int]
    dtype: np.dtype[Any] | None  # None if they are quantised
    groups: Iterable[NDArray[Any] | Quantized]  # lazy in the parent, and a list in a message


@dataclass(frozen=True, eq=False)
class HostVector:
    values: Floats

    def __len__(self) -> int:
        return len(self.values)


@dataclass(frozen=True)
class AllReduce:
    """Add up the ranks' rows."""


@dataclass(frozen=True, eq=False)
class Select:
    """Pick columns: of this rank's rows, or of all the ranks' side by side, each padded to `gather_width`."""

    columns: NDArray[np.intp]
    gather_width: int | None = None


@dataclass(frozen=True)
class Joined:
    """A share of a matrix, whose results mean something once they are joined with the other ranks'."""

    part: Held
    join: AllReduce | Select
    first_row: int = 0  # of a table


# The only classes that a message can make.
_CLASSES: dict[str, Any] = {
    name: value
    for names in (globals(), *map(vars, (batch, cache, config, graph, protocol, quantized, scores)))
    for name, value in names.items()
    if isinstance(value, type) and is_dataclass(value)
}
_DTYPES: dict[str, np.dtype[Any]] = {
    **{name: value for name, value in vars(batch).items() if isinstance(value, np.dtype)},
    **{np.dtype(kind).name: np.dtype(kind) for kind in (*"?bBhHiIqQefd", ml_dtypes.bfloat16)},
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_SIZES = struct.Struct("<QQ")
_ALIGNMENT = 16


class Outgoing:
    """A message that is ready to be written. It refers to the value's arrays, and copies few."""

    def __init__(self, value: object) -> None:
        self._arrays: list[Bytes] = []
        self._size = 0
        self._text = json.dumps(self._plain(value)).encode()

    def write(self, stream: BufferedIOBase) -> None:
        stream.write(_SIZES.pack(len(self._text), self._size) + self._text)
        for array in self._arrays:
            stream.write(array.data)
            stream.write(bytes(-len(array) % _ALIGNMENT))
        stream.flush()

    def _plain(self, value: Any) -> object:
        """Every JSON object has one key, which says what it stands for."""
        match value:
            case np.ndarray():
                offset = self._size
                self._arrays.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
                self._size += value.nbytes + -value.nbytes % _ALIGNMENT
                return {"array": [_DTYPE_NAMES[value.dtype], value.shape, offset]}
            case None | str() | int() | float():
                return value
            case np.generic():
                return value.item()
            case np.dtype():
                return {"dtype": _DTYPE_NAMES[value]}
            case os.PathLike():
                return os.fspath(value)
            case tuple():
                return {"tuple": [self._plain(x) for x in value]}
            case Sequence():
                return [self._plain(x) for x in value]
            case Mapping():
                return {"dict": [[key, self._plain(x)] for key, x in value.items()]}
        name = type(value).__name__
        if _CLASSES.get(name) is not type(value):
            raise TypeError(f"a {name} cannot be sent to another process")
        return {name: [[x.name, self._plain(getattr(value, x.name))] for x in fields(value)]}


@dataclass(frozen=True, eq=False)
class Incoming:
    text: bytes
    payload: Bytes

    @classmethod
    def read(cls, stream: BufferedIOBase) -> Self:
        """Raises EOFError once the other process has gone."""
        text_size, payload_size = _SIZES.unpack(_read(stream, _SIZES.size).data)
        return cls(_read(stream, text_size).tobytes(), _read(stream, payload_size))

    def decode(self, resolvers: Mapping[type, Callable[[Any], object]]) -> Any:
        """An instance of one of the resolvers' classes is replaced with what its resolver makes of it."""

        def build(tagged: dict[str, Any]) -> object:
            ((kind, content),) = tagged.items()
            match kind:
                case "array":
                    dtype, shape, offset = content
                    return np.ndarray(shape, _DTYPES[dtype], self.payload[offset:])
                case "dtype":
                    return _DTYPES[content]
                case "tuple":
                    return tuple(content)
                case "dict":
                    return dict(content)
            value = _CLASSES[kind](**dict(content))
            return resolvers[type(value)](value) if type(value) in resolvers else value

        return json.loads(self.text, object_hook=build)


def _read(stream: BufferedIOBase, size: int) -> Bytes:
    data = np.empty(size, np.uint8)
    if stream.readinto(data.data) != size:
        raise EOFError
    return data
