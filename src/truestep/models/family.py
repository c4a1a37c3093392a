"""What the engine needs of a family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from truestep.backends.cache import CacheGroup
from truestep.backends.protocol import Head, Ops, Rows
from truestep.checkpoints.naming import Naming
from truestep.checkpoints.tensors import StoredTensor
from truestep.checkpoints.weights import Weights
from truestep.models.tower import Tower


class TextModel(Protocol):
    """A decoder; or a text encoder, which has no cache and so takes each prompt in one step."""

    @property
    def vocab_size(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def max_positions(self) -> int: ...
    @property
    def image_width(self) -> int: ...
    @property
    def head(self) -> Head | None: ...
    @property
    def cache_groups(self) -> Sequence[CacheGroup]: ...

    def forward(self, ops: Ops) -> Rows:
        """The readout rows' last hidden states."""


@dataclass(frozen=True)
class Family:
    load_text: Callable[[Any, Weights], TextModel]
    load_tower: Callable[[Any, Weights], Tower] | None = None
    naming: Naming = field(default_factory=lambda: Naming(base="model."))
    generates: bool = True
    per_layer_fields: frozenset[str] = frozenset()  # those of its config that may differ between layers
    # Given the config, a tensor's name and the tensor: the bytes that it takes beyond its own, once rebuilt.
    extra_bytes: Callable[[Any, str, StoredTensor], int] = lambda config, name, tensor: 0
    # What a checkpoint is served as, if it came without its tower or without its image processor.
    without_images: "Family | None" = None
