"""Following a stream, so that another replica can finish it, and telling whose fault an error is."""

import re
import secrets
from collections.abc import AsyncGenerator
from dataclasses import asdict, dataclass, field
from typing import Any

from truestep.errors import InvalidRequestError, excerpt
from truestep.fleet.replica import ModelInfo
from truestep.fleet.requests import GENERATION_PATHS, RoutedRequest
from truestep.net.peers import Attempt
from truestep.net.replies import EventReader, HttpReply, Json, PeerError, error_in

# Errors of a replica that is fit for other requests.
_DECLINED = ("model_not_found", "encoder_unavailable", "fleet_unavailable")
# llama.cpp answers 500 to some bad requests.
_LLAMA_CPP_REFUSAL = re.compile(
    r"Failed to parse (messages|tools)|\[json\.exception|\w+ input is not supported"
)


class DeclinedError(PeerError):
    """The replica works, but cannot take this request now."""


class MissingModelError(DeclinedError):
    """The replica no longer has the model that it listed."""


class BusyError(DeclinedError):
    """The replica has too many requests."""


def check_reply(reply: HttpReply, resuming: bool) -> None:
    """Raise if another replica should be tried. Once a stream has begun, no whole reply will do."""
    if reply.status == 200 and not resuming:
        return
    status, error = reply.status, reply.error
    if status == 429:
        raise BusyError(str(reply))
    if error.get("code") == "model_not_found":
        raise MissingModelError(str(reply))
    if (resuming and status < 500) or status == 408 or error.get("code") in _DECLINED:
        raise DeclinedError(str(reply))
    is_refusal = (400 <= status < 500 and status != 401) or status == 501  # a wrong key is ours
    if resuming or not (is_refusal or _would_recur(error)):
        raise PeerError(str(reply))


def check_error_event(error: dict[str, Any]) -> None:
    """Raise if another replica should finish the stream that this error is in."""
    problem = f"it sent an error: {excerpt(error['message'])}"
    if error.get("code") in (*_DECLINED, "conflict"):
        raise DeclinedError(problem)
    if not (error.get("code") == 400 or error.get("type") == "invalid_request_error" or _would_recur(error)):
        raise PeerError(problem)


def _would_recur(error: dict[str, Any]) -> bool:
    code = error.get("code")
    return code == "numerical_error" or (code == 500 and bool(_LLAMA_CPP_REFUSAL.match(error["message"])))


@dataclass(slots=True)
class ChoiceProgress:
    index: int
    output_ids: list[int] = field(default_factory=list)
    characters: int = 0
    cached_tokens: int = 0
    finished: bool = False


def new_seed() -> int:
    return secrets.randbits(62)


class Transcript:
    """What a stream has delivered so far, which is all that another replica needs to go on with it."""

    def __init__(self, request: RoutedRequest) -> None:
        self.chunks = 0
        self.tokens = 0
        self.resumable = False
        self._request = request
        self._head: Json = {}
        self._has_usage = False
        self._followed = request.streams and request.path in GENERATION_PATHS
        # A client that fails over between gateways keeps a transcript too, and needs the progress.
        given = request.body.get("resume") if self._followed else None
        self._relays = given is not None
        try:
            given = given or {}
            self.fingerprint: str | None = given.get("fingerprint")
            self._seed = new_seed() if given.get("seed") is None else given["seed"]
            self._choices = {entry["index"]: ChoiceProgress(**entry) for entry in given.get("choices") or ()}
        except (AttributeError, TypeError, KeyError):
            raise InvalidRequestError("resume is not a stream's progress", "resume") from None

    @property
    def complete(self) -> bool:
        """Whether only `[DONE]` is missing."""
        finished = sum(choice.finished for choice in self._choices.values())
        return (
            self.chunks > 0
            and finished >= self._request.choices
            and self._has_usage >= self._request.wants_usage
        )

    def resume(self, info: ModelInfo) -> Json | None:
        """The `resume` field for the next attempt, if its replica takes one."""
        self.resumable = self._followed and info.fingerprint is not None
        if not self.resumable:
            return None
        if self.fingerprint is None and not self._choices:
            return {"seed": self._seed}
        choices = list(map(asdict, self._choices.values()))
        return {"seed": self._seed, "fingerprint": self.fingerprint, "choices": choices}

    async def relay(self, attempt: Attempt) -> AsyncGenerator[list[Json], None]:
        """The chunks of one attempt's stream, as many at a time as have arrived."""
        reader = EventReader()
        while not reader.done:
            piece = await attempt.next_piece()
            batch: list[Json] = []
            try:
                for chunk in reader.feed(piece):
                    if chunk.get("error"):
                        check_error_event(error := error_in(chunk))
                        yield [*batch, {"error": error}]
                        return
                    self._record(chunk)
                    batch.append(chunk)
            except PeerError:
                if batch:
                    yield batch  # they have been counted as delivered
                raise
            if batch:
                yield batch
            if not piece:
                break
        if not (self.complete or (reader.done and self.chunks)):
            raise PeerError("its stream ended early")

    def _record(self, chunk: Json) -> None:
        """Note a chunk that is about to be delivered, and make it look like one of the first replica's."""
        try:
            for choice in chunk.get("choices") or ():
                self._record_choice(choice)
        except (AttributeError, TypeError, KeyError):
            self.resumable = False
            raise PeerError("it sent a chunk that is not in OpenAI's format") from None
        if not self.chunks:
            self._head = {name: chunk[name] for name in ("id", "created") if name in chunk}
        if self.resumable:
            chunk.update(self._head)
            self.fingerprint = self.fingerprint or chunk.get("system_fingerprint")
            self.resumable = self.fingerprint is not None
        self._has_usage = bool(chunk.get("usage")) and not chunk.get("choices")
        self.chunks += 1

    def _record_choice(self, choice: Json) -> None:
        index = choice.get("index", 0)
        progress = self._choices.get(index) or self._choices.setdefault(index, ChoiceProgress(index))
        progress.finished = progress.finished or bool(choice.get("finish_reason"))
        made = choice.get("progress") if self._relays or not self.resumable else choice.pop("progress", None)
        if made is None:
            self.resumable = False
            self.tokens += 1
        else:
            progress.output_ids += made["token_ids"]
            progress.characters = made["characters"]
            progress.cached_tokens = made.get("cached_tokens", 0)
            self.tokens += len(made["token_ids"])
