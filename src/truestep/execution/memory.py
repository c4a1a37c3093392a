"""Where the weights and the cache live: the host's memory is reckoned, and a device's is measured."""

from dataclasses import dataclass
from typing import NamedTuple

from truestep import hardware
from truestep.backends.protocol import Backend, CacheSpec
from truestep.config import EngineConfig
from truestep.execution import sizing, trial
from truestep.models.family import TextModel
from truestep.models.tower import Tower


class CachedModel(NamedTuple):
    model: TextModel
    spec: CacheSpec


@dataclass(frozen=True)
class HostMemory:
    config: EngineConfig
    after_weights: int
    promised: int  # what other engines' caches have yet to take

    def room(self, models: list[CachedModel], tower: Tower | None) -> int:
        return self.after_weights - sum(sizing.working_bytes(self.config, model) for model, _ in models)


@dataclass(frozen=True)
class DeviceMemory:
    config: EngineConfig
    backend: Backend
    before_weights: int
    promised: int = 0  # a cache on a device takes all its memory at once

    def room(self, models: list[CachedModel], tower: Tower | None) -> int:
        return trial.room_on_device(self.config, self.backend, self.before_weights, models, tower)


def open_memory(
    config: EngineConfig, backend: Backend, weight_bytes: int, draft_bytes: int, promised: int
) -> HostMemory | DeviceMemory:
    """Call it before loading, and `room` after."""
    if (free := backend.free_device_memory()) is not None:
        return DeviceMemory(config, backend, free)
    room = sizing.room_after_weights(config, hardware.available_memory(), weight_bytes, draft_bytes)
    return HostMemory(config, room, promised)
