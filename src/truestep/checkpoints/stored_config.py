"""Keeps what transformers made of a config, so that later starts need not import it."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

import xxhash

from truestep.store import Store
from truestep.version import derivation

Snapshot = dict[str, Any]


class StoredConfig:
    """The plain attributes of a transformers config. Any other is fetched from the real one."""

    def __init__(self, snapshot: Snapshot, real: Callable[[], Any]) -> None:
        vars(self).update(snapshot["values"], _snapshot=snapshot, _real=real)
        for name, part in snapshot["parts"].items():
            vars(self)[name] = StoredConfig(part, _attribute_of(real, name))

    def get_text_config(self) -> Any:
        name = self._snapshot["text"]
        return self if name is None else getattr(self, name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._snapshot["aliases"]:
            return getattr(self, self._snapshot["aliases"][name])
        if name in self._snapshot["others"]:
            return getattr(self._real(), name)
        raise AttributeError(f"{self._snapshot['class']!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[self._snapshot["aliases"].get(name, name)] = value


def stored_config(store: Store, settings: dict[str, Any], parse: Callable[[], Any]) -> StoredConfig:
    """`parse` makes the real config of these settings. A first start gets the same stand-in as the next."""
    key, real = f"config {xxhash.xxh3_128_hexdigest(json.dumps(settings).encode())}", cache(parse)
    if found := store.get(key, derivation()):
        encoded = found[0].tobytes()
    else:
        encoded = json.dumps(_snapshot(real())).encode()
        store.put(key, derivation(), [encoded])
    return StoredConfig(json.loads(encoded), real)


def _attribute_of(owner: Callable[[], Any], name: str) -> Callable[[], Any]:
    return lambda: getattr(owner(), name)


def _snapshot(config: Any) -> Snapshot:
    from transformers import PreTrainedConfig

    aliases, text = dict(config.attribute_map), config.get_text_config()
    values, parts, others = {}, {}, []
    for name in {name for name in dir(config) if not name.startswith("_")} - aliases.keys():
        # Only what is stored: a property may log, or follow from a field that we change.
        value = vars(config).get(name, getattr(type(config), name, None))
        varies = name in (getattr(config, "per_layer_attributes", None) or ())
        if isinstance(value, PreTrainedConfig):
            parts[name] = _snapshot(value)
        elif _survives_json(value) and not varies:
            values[name] = value
        else:
            others.append(name)
    values["is_heterogeneous"] = getattr(config, "is_heterogeneous", False)
    return {
        "class": type(config).__name__,
        "text": None if text is config else next(name for name, x in vars(config).items() if x is text),
        "aliases": aliases,
        "values": values,
        "parts": parts,
        "others": others,
    }


def _survives_json(value: object) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _survives_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_survives_json, value))
    return value is None or type(value) in (str, int, float, bool)
