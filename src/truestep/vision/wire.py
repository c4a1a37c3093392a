"""What a server and an encoder worker say to each other: JSON in headers, tensors as safetensors.

The protocol is private, and may change with the version. `GET /identity` is the probe. `POST /encode` takes
an image file with an `ImageJob`, and answers float32 `embeddings`. `PUT /adapters/DIGEST` takes an adapter's
tower part, after a 424 has said that the worker lacks it. Both carry the server's `Identity`.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache
from hashlib import sha256
from typing import Any, Self, TypeVar

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import TypeAdapter, ValidationError

from truestep.backends.protocol import SHARDED, Backend, LowRank
from truestep.config import EngineConfig
from truestep.errors import InvalidRequestError
from truestep.scores import Floats
from truestep.version import arithmetic
from truestep.vision.prompts import ImagePrompts
from truestep.vision.protocol import Encoding

T = TypeVar("T")
CacheKey = tuple[str | None, ...]

IDENTITY_HEADER = "truestep-identity"
JOB_HEADER = "truestep-job"
# Statuses with a meaning of their own here.
OTHER_IDENTITY = 409
UNKNOWN_ADAPTER = 424

LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


@dataclass(frozen=True)
class Identity:
    """What decides an embedding's bits, beside the image and the adapter.

    Every release has these three fields, so that each can read another's and say how it differs.
    """

    weights: str
    backend: str
    version: str

    @classmethod
    def here(cls, weights: str, config: EngineConfig, backend: Backend, images: ImagePrompts) -> Self:
        """Back ends that promise no bits need only be of one kind, so their GPUs may differ.

        Ranks are left out: a server that is split over many GPUs takes workers that have one each.
        """
        return cls(
            weights,
            (backend.arithmetic or config.backend).partition(SHARDED)[0],
            arithmetic(images.fingerprint),
        )

    def difference(self, wanted: "Identity") -> str | None:
        found = [
            f"{name} {value}, not {getattr(wanted, name)}"
            for name, value in asdict(self).items()
            if value != getattr(wanted, name)
        ]
        return f"it has {' and '.join(found)}" if found else None


@dataclass(frozen=True)
class Greeting:
    """A worker's answer to a probe."""

    identity: Identity
    max_batch: int


@dataclass(frozen=True)
class ImageJob:
    """How to encode the image file in a request's body. A reader ignores the fields that it does not know."""

    key: str
    options: dict[str, Any]
    adapter: str | None = None  # a digest
    salt: str | None = None  # a digest of the request's `cache_salt`, which may be long and is a secret

    @classmethod
    def of(cls, encoding: Encoding) -> Self:
        adapter = encoding.adapter.digest if encoding.adapter else None
        salt = (
            None
            if encoding.salt is None
            else sha256(encoding.salt.encode(errors="surrogatepass")).hexdigest()
        )
        return cls(encoding.image.key, dict(encoding.image.options), adapter, salt)

    @property
    def cache_key(self) -> CacheKey:
        return self.key, self.adapter, self.salt


def to_json(message: Identity | Greeting | ImageJob) -> str:
    return json.dumps(asdict(message))


def from_json(kind: type[T], text: str | bytes) -> T:
    try:
        message: T = _parser(kind).validate_json(text)  # type: ignore[arg-type]
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join([kind.__name__.lower(), *map(str, problem["loc"])])
        raise InvalidRequestError(f"{where} is missing or malformed: {problem['msg']}") from None
    return message


def pack_embeddings(embeddings: Floats) -> bytes:
    return _pack({"embeddings": embeddings})


def unpack_embeddings(data: bytes, shape: tuple[int, int]) -> Floats:
    tensors = _unpack(data)
    if (found := {name: tensor.shape for name, tensor in tensors.items()}) != {"embeddings": shape}:
        raise InvalidRequestError(f"expected embeddings of shape {shape}, not {found!s:.200}")
    return tensors["embeddings"]


def pack_adapter(changes: Mapping[str, LowRank]) -> bytes:
    downs = {f"{matrix}.down": change.down for matrix, change in changes.items()}
    return _pack(downs | {f"{matrix}.up": change.up for matrix, change in changes.items()})


def unpack_adapter(data: bytes) -> dict[str, LowRank]:
    tensors = _unpack(data)
    matrices = sorted({name.rpartition(".")[0] for name in tensors})
    if not tensors or tensors.keys() != {f"{name}.{half}" for name in matrices for half in ("down", "up")}:
        raise InvalidRequestError("an adapter must hold MATRIX.down and MATRIX.up for one or more matrices")
    return {name: LowRank(tensors[f"{name}.down"], tensors[f"{name}.up"]) for name in matrices}


@cache
def _parser(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _pack(tensors: Mapping[str, Floats]) -> bytes:
    # safetensors copies a buffer as it lies, whatever the strides.
    return safetensors.numpy.save({name: np.ascontiguousarray(x) for name, x in tensors.items()})


def _unpack(data: bytes) -> dict[str, Floats]:
    try:
        stored = safetensors.deserialize(data)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise InvalidRequestError(f"the body is not safetensors: {error!s:.200}") from None
    if any(tensor["dtype"] != "F32" or len(tensor["shape"]) != 2 for _, tensor in stored):
        raise InvalidRequestError("every tensor must be a float32 matrix")
    return {name: np.frombuffer(x["data"], np.float32).reshape(x["shape"]) for name, x in stored}
