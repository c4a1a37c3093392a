"""What a stream has delivered so far, which is all that another replica needs to go on with it."""

import secrets
from collections.abc import AsyncGenerator
from dataclasses import asdict, dataclass, field

from truestep.errors import InvalidRequestError
from truestep.fleet.attempt import Attempt, BackendError, error_in
from truestep.fleet.cards import Card, Json
from truestep.fleet.events import EventReader
from truestep.fleet.job import GENERATION_PATHS, Job
from truestep.fleet.verdicts import judge_event


@dataclass(slots=True)
class Progress:
    index: int
    output_ids: list[int] = field(default_factory=list)
    characters: int = 0
    cached_tokens: int = 0
    finished: bool = False


def new_seed() -> int:
    return secrets.randbits(62)


class Transcript:
    def __init__(self, job: Job) -> None:
        self.chunks = 0
        self.tokens = 0
        self.resumable = False
        self._job = job
        self._head: Json = {}
        self._has_usage = False
        self._followed = job.streams and job.path in GENERATION_PATHS
        # A client that fails over between gateways keeps a transcript too, and needs the progress.
        given = job.body.get("resume") if self._followed else None
        self._relays = given is not None
        try:
            given = given or {}
            self.fingerprint: str | None = given.get("fingerprint")
            self._seed = new_seed() if given.get("seed") is None else given["seed"]
            self._choices = {entry["index"]: Progress(**entry) for entry in given.get("choices") or ()}
        except (AttributeError, TypeError, KeyError):
            raise InvalidRequestError("resume is not a stream's progress", "resume") from None

    @property
    def complete(self) -> bool:
        """Whether only `[DONE]` is missing."""
        finished = sum(choice.finished for choice in self._choices.values())
        return self.chunks > 0 and finished >= self._job.choices and self._has_usage >= self._job.wants_usage

    def resume(self, card: Card) -> Json | None:
        """The `resume` field for the next attempt, if its backend takes one."""
        self.resumable = self._followed and card.fingerprint is not None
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
            piece = await attempt.piece()
            batch: list[Json] = []
            try:
                for chunk in reader.chunks(piece):
                    if chunk.get("error"):
                        judge_event(error := error_in(chunk))
                        yield [*batch, {"error": error}]
                        return
                    self._record(chunk)
                    batch.append(chunk)
            except BackendError:
                if batch:
                    yield batch  # they have been counted as delivered
                raise
            if batch:
                yield batch
            if not piece:
                break
        if not (self.complete or (reader.done and self.chunks)):
            raise BackendError("its stream ended early")

    def _record(self, chunk: Json) -> None:
        """Note a chunk that is about to be delivered, and make it look like one of the first backend's."""
        try:
            for choice in chunk.get("choices") or ():
                self._record_choice(choice)
        except (AttributeError, TypeError, KeyError):
            self.resumable = False
            raise BackendError("it sent a chunk that is not in OpenAI's format") from None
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
        progress = self._choices.get(index) or self._choices.setdefault(index, Progress(index))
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
