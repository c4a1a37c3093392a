"""Following a stream, so that another replica can finish it, and telling whose fault an error is."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from dataclasses import asdict, dataclass, field
from typing import Any

from truestep.errors import InvalidRequestError, excerpt
from truestep.fleet.replica import ModelInfo
from truestep.fleet.requests import RoutedRequest
from truestep.net.ledger import MISSED_UPDATE
from truestep.net.peers import Attempt
from truestep.net.replies import EventReader, HttpReply, Json, PeerError, error_in
from truestep.server.errors import CODE_HEADER

# Errors of a replica that is fit for other requests.
_DECLINED = (
    "model_not_found",
    "model_unavailable",
    "model_asleep",
    "encoder_unavailable",
    "fleet_unavailable",
)
# llama.cpp answers 500 to some bad requests.
_LLAMA_CPP_REFUSAL = re.compile(
    r"Failed to parse (messages|tools)|\[json\.exception|\w+ input is not supported"
)


class DeclinedError(PeerError):
    """The replica works, but cannot take this request now."""


class MissingModelError(DeclinedError):
    """The replica no longer has the model, or the update, that it listed."""


class BusyError(DeclinedError):
    """The replica has too many requests."""


class NotStoredError(DeclinedError):
    """The replica does not have the response that the request continues."""


def check_reply(reply: HttpReply, resuming: bool) -> None:
    """Raise if another replica should be tried. Once a stream has begun, no whole reply will do."""
    if reply.status == 200 and not resuming:
        return
    status = reply.status
    code = reply.headers.get(CODE_HEADER) or reply.error.get("code")  # only OpenAI's errors hold a code
    if status == 429:
        raise BusyError(str(reply))
    if code in ("model_not_found", MISSED_UPDATE):
        raise MissingModelError(str(reply))
    if code == "previous_response_not_found":
        raise NotStoredError(reply.error["message"])
    if (resuming and status < 500) or status == 408 or code in _DECLINED:
        raise DeclinedError(str(reply))
    is_refusal = (400 <= status < 500 and status != 401) or status == 501  # a wrong key is ours
    if resuming or not (is_refusal or _would_recur(reply.error | {"code": code})):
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


class Transcript(ABC):
    """What a stream has delivered so far, which is all that another replica needs to go on with it."""

    def __init__(self, request: RoutedRequest) -> None:
        self.events = 0
        self.tokens = 0
        self.resumable = False
        self._request = request
        self._followed = request.streams and request.route.stream is not None
        # A caller that fails over between gateways keeps a transcript too, and needs the progress.
        given = request.body.get("resume") if self._followed else None
        self._caller_resumes = given is not None
        try:
            given = given or {}
            self.fingerprint: str | None = given.get("fingerprint")
            self._seed = new_seed() if given.get("seed") is None else given["seed"]
            self._choices = {entry["index"]: ChoiceProgress(**entry) for entry in given.get("choices") or ()}
            self._state = given.get("state")  # what the dialect needs beside the tokens, such as its ids
        except (AttributeError, TypeError, KeyError):
            raise InvalidRequestError("resume is not a stream's progress", "resume") from None

    @staticmethod
    def of(request: RoutedRequest) -> "Transcript":
        return (
            EnvelopeTranscript(request) if request.route.stream == "envelopes" else ChunkTranscript(request)
        )

    @property
    @abstractmethod
    def complete(self) -> bool:
        """Whether the caller has all that the reply holds."""

    def resume(self, info: ModelInfo) -> Json | None:
        """The `resume` field for the next attempt, if its replica takes one."""
        self.resumable = self._followed and info.fingerprint is not None and self._request.suits(info)
        if not self.resumable:
            return None
        if self.fingerprint is None and not self._choices:
            return {"seed": self._seed}
        choices = list(map(asdict, self._choices.values()))
        resume = {"seed": self._seed, "fingerprint": self.fingerprint, "choices": choices}
        return resume if self._state is None else resume | {"state": self._state}

    async def relay(self, attempt: Attempt) -> AsyncGenerator[list[Json], None]:
        """The events of one attempt's stream, as many at a time as have arrived."""
        reader = EventReader()
        while not reader.done:
            piece = await attempt.next_piece()
            batch: list[Json] = []
            try:
                for event in reader.feed(piece):
                    if event.get("error"):
                        check_error_event(error := error_in(event))
                        yield [*batch, self._error_event(event, error)]
                        return
                    self._record(event)
                    batch.append(event)
            except PeerError:
                if batch:
                    yield batch  # they have been counted as delivered
                raise
            if batch:
                yield batch
            if not piece:
                break
        if not (self.complete or (reader.done and self.events)):
            raise PeerError("its stream ended early")

    def _record(self, event: Json) -> None:
        try:
            self._read(event)
        except (AttributeError, TypeError, KeyError):
            self.resumable = False
            raise PeerError("it sent an event that is not in the route's format") from None
        self.events += 1

    @abstractmethod
    def _read(self, event: Json) -> None:
        """Note an event that is about to be delivered."""

    def _error_event(self, event: Json, error: Json) -> Json:
        return {"error": error}

    def _choice(self, index: int) -> ChoiceProgress:
        return self._choices.get(index) or self._choices.setdefault(index, ChoiceProgress(index))

    def _advance(self, choice: ChoiceProgress, made: Json) -> None:
        choice.output_ids += made["token_ids"]
        choice.characters = made["characters"]
        choice.cached_tokens = made.get("cached_tokens", 0)
        self.tokens += len(made["token_ids"])


class EnvelopeTranscript(Transcript):
    """For any dialect: each event has the new tokens, and in `send` the caller's text, which is not read."""

    _enveloped = _ended = False

    @property
    def complete(self) -> bool:
        return self._ended

    def resume(self, info: ModelInfo) -> Json | None:
        """A back end that has no fingerprint is asked for envelopes too, since they show the stream's end."""
        self._enveloped = self._followed and self._request.suits(info)
        return super().resume(info) or ({} if self._enveloped else None)

    def relay(self, attempt: Attempt) -> AsyncGenerator[list[Json], None]:
        return super().relay(attempt) if self._enveloped else self._wrap(attempt)

    async def _wrap(self, attempt: Attempt) -> AsyncGenerator[list[Json], None]:
        """Another server's stream goes on as it is, in whole events, so that an error event can follow."""
        separator = b"\n" if self._request.path.startswith("/api/") else b"\n\n"
        pending = b""
        while piece := await attempt.next_piece():
            whole, found, pending = (pending + piece).replace(b"\r\n", b"\n").rpartition(separator)
            if found:
                self.events += 1
                self.tokens += whole.count(separator) + 1
                yield [{"send": (whole + found).decode(errors="replace")}]
        if pending.strip() or not self.events:
            raise PeerError("its stream ended early")
        self._ended = True

    def _read(self, event: Json) -> None:
        if not isinstance(event["send"], str):
            raise TypeError
        for made in event["choices"]:
            self._advance(self._choice(made["index"]), made)
        self.fingerprint = self.fingerprint or event["fingerprint"]
        self._state, self._ended = event["state"], event["end"]

    def _error_event(self, event: Json, error: Json) -> Json:
        return {"error": error, "send": str(event.get("send", ""))}


class ChunkTranscript(Transcript):
    """For OpenAI's chat and completions, where every release reports `progress` in each chunk's choices."""

    _has_usage = False

    @property
    def complete(self) -> bool:
        options = self._request.body.get("stream_options")
        lacks_usage = isinstance(options, dict) and options.get("include_usage") and not self._has_usage
        finished = sum(choice.finished for choice in self._choices.values())
        return self.events > 0 and finished >= self._request.choices and not lacks_usage

    def _read(self, event: Json) -> None:
        for choice in event.get("choices") or ():
            progress = self._choice(choice.get("index", 0))
            progress.finished = progress.finished or bool(choice.get("finish_reason"))
            keeps_progress = self._caller_resumes or not self.resumable
            if made := choice.get("progress") if keeps_progress else choice.pop("progress", None):
                self._advance(progress, made)
            else:
                self.resumable = False
                self.tokens += 1
        if not self.events:
            self._head: Json = {name: event[name] for name in ("id", "created") if name in event}
        if self.resumable:
            event.update(self._head)  # so that every replica's chunks look like the first one's
            self.fingerprint = self.fingerprint or event.get("system_fingerprint")
            self.resumable = self.fingerprint is not None
        self._has_usage = bool(event.get("usage")) and not event.get("choices")
