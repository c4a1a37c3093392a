"""Stored responses, for `previous_response_id`. A gateway keeps a store too, so it holds plain JSON."""

import re
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from truestep.errors import InvalidRequestError, UnknownResponseError

Json = dict[str, Any]

# An output item's id holds its response's, so that the item can be found from it.
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_\d+")


class _Stored(NamedTuple):
    inputs: bytes  # the whole conversation before the response, so that it outlives the earlier ones
    response: bytes

    @property
    def size(self) -> int:
        return len(self.inputs) + len(self.response)


class Conversations:
    """In memory, and bounded: the response that was used longest ago goes first. Any thread may call it."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._stored: OrderedDict[str, _Stored] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def expand(self, given: object, previous_id: object) -> list[Any]:
        """A request's `input` as items: after the conversation that it continues, and with no references."""
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given or []
        if not isinstance(items, list):
            raise InvalidRequestError("input must be a string or a list of items", "input")
        earlier = []
        if previous_id not in (None, ""):
            stored = self._find(str(previous_id), "previous_response_id")
            earlier = [*from_json(stored.inputs), *from_json(stored.response)["output"]]
        return [*earlier, *self._resolved(items)]

    def put(self, inputs: Sequence[Any], response: Mapping[str, Any]) -> None:
        if response.get("store") is False:
            return
        stored = _Stored(to_json(inputs), to_json(response))
        if stored.size > self.max_bytes:
            return
        with self._lock:
            self._forget(response["id"])
            self._stored[response["id"]] = stored
            self._bytes += stored.size
            while self._bytes > self.max_bytes:
                self._forget(next(iter(self._stored)))

    def get(self, response_id: str) -> Any:
        return from_json(self._find(response_id, None).response)

    def delete(self, response_id: str) -> None:
        self._find(response_id, None)
        with self._lock:
            self._forget(response_id)

    def _find(self, response_id: str, param: str | None) -> _Stored:
        with self._lock:
            if (stored := self._stored.get(response_id)) is None:
                raise UnknownResponseError(
                    f"no response {response_id!r:.80} is stored: send the whole conversation instead "
                    "(--response-store-size)",
                    param,
                )
            self._stored.move_to_end(response_id)
            return stored

    def _forget(self, response_id: str) -> None:
        if stored := self._stored.pop(response_id, None):
            self._bytes -= stored.size

    def _resolved(self, items: list[Any]) -> list[Any]:
        @cache
        def unused_outputs(response_id: str) -> dict[str, Json]:
            return {
                item["id"]: item for item in from_json(self._find(response_id, "input").response)["output"]
            }

        def resolve(item: Any) -> Any:
            if not isinstance(item, dict) or (item.get("type") != "item_reference" and item.keys() != {"id"}):
                return item
            found = _ITEM_ID.fullmatch(item_id := str(item.get("id")))
            # Each is taken once, or a small body could stand for a huge conversation.
            if not found or (output := unused_outputs(f"resp_{found[1]}").pop(item_id, None)) is None:
                raise UnknownResponseError(
                    f"the item {item_id!r:.80} is not stored, or is given twice", "input"
                )
            return output

        return [resolve(item) for item in items]
