"""What a route works with: a borrowed model, the threads that make prompts, and its calls."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.types import Scope

from truestep.config import Task
from truestep.core.output import Call
from truestep.engine.chat import Usage
from truestep.engine.lending import HostedModel, Lender
from truestep.engine.prompting import PreparedChat
from truestep.engine.served import ServedModel
from truestep.errors import ContextLengthError, InvalidRequestError, OverloadedError, UnknownModelError
from truestep.images import Prompt
from truestep.request import Completion, Request, SamplingParams
from truestep.server.bodies import LARGE_BODY
from truestep.server.catalog import served_name
from truestep.server.conversations import Conversations
from truestep.server.middleware import IGNORED_HEADER, WARNING_HEADER, Visit, harmless_text
from truestep.server.ordering import Ordering
from truestep.server.settings import ServerSettings
from truestep.text.chat import ChatRequest, image_references
from truestep.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

T = TypeVar("T")

# Decoding takes cores from the engine, and hundreds of megabytes for the largest images.
DECODING_THREADS = 2
# So does tokenising this many bytes, which is therefore done on the same threads.
HUGE_TEXT = 1 << 20
# These mostly wait. They are apart so that a slow host holds up only prompts with URLs.
FETCHING_THREADS = 8
# Several, so that a cached or simple grammar can pass one that takes a second.
COMPILING_THREADS = 4
# Checking this many ids takes a few milliseconds.
_MANY_IDS = 50_000
# Clients choose the names of ignored fields, so a header holds only this many, and the log this many in all.
_MOST_NAMED, _MOST_WARNINGS = 16, 256


class PromptThreads:
    """Slow kinds of prompt have threads of their own, so that ordinary text never waits for them."""

    def __init__(self, max_waiting: int) -> None:
        self._decoding = ThreadPoolExecutor(DECODING_THREADS, "truestep-decode")
        self._fetching = ThreadPoolExecutor(FETCHING_THREADS, "truestep-fetch")
        self._compiling = ThreadPoolExecutor(COMPILING_THREADS, "truestep-grammar")
        self._max_waiting = max_waiting
        self.waiting = 0

    async def run(self, make: Callable[[], T], images: Sequence[object], body_bytes: int) -> T:
        """Run `make`, which reads `images`. If the caller is cancelled first, it never starts."""
        if not images and body_bytes < HUGE_TEXT:
            return await asyncio.to_thread(make)
        pool = self._fetching if any(map(_is_remote, images)) else self._decoding
        return await self._queue(pool, make)

    async def compile(self, make: Callable[[], T]) -> T:
        return await self._queue(self._compiling, make)

    async def _queue(self, pool: ThreadPoolExecutor, make: Callable[[], T]) -> T:
        # The engine cannot count these calls yet, and each holds its body in memory.
        if self.waiting >= self._max_waiting:
            raise OverloadedError(
                f"{self.waiting} calls are waiting for their prompts or grammars (--max-waiting-calls)"
            )
        self.waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, make)
        finally:
            self.waiting -= 1


def _is_remote(image: object) -> bool:
    return isinstance(image, str) and image[:8].lower().startswith(("http://", "https://"))


class RequestContext:
    # These are set by `borrow`.
    model: HostedModel
    model_name: str
    engine: ServedModel
    tokenizer: Tokenizer

    def __init__(self, scope: Scope, body_bytes: int) -> None:
        self.lender: Lender = scope["app"].lender
        self.settings: ServerSettings = scope["app"].settings
        self.threads: PromptThreads = scope["app"].threads
        self.conversations: Conversations = scope["app"].conversations
        self.ordering: Ordering = scope["app"].ordering
        self.scope = scope
        self.path: str = scope["path"]
        self.visit: Visit = scope["visit"]
        self.usage: Callable[[], Usage] | None = None  # the log reads it when the request ends
        self._warned: set[str] = scope["app"].warned
        self._ignored: dict[str, None] = {}
        self._large = body_bytes > LARGE_BODY
        self._body_bytes = body_bytes
        self._calls: list[Call] = []
        self.loan: Future[ServedModel] | None = None
        self._closed = False

    def choose(self, name: str | None, task: Task | None = None) -> HostedModel:
        if name and self.path.startswith("/api/") and not self.lender.find(name):
            name = served_name(name)
        return self.lender.choose(name or None, task)

    async def borrow(self, model: HostedModel) -> None:
        """Wait until the model is loaded. It stays so until this request ends."""
        self.model, self.model_name = model, model.name
        self.loan = loan = self.lender.borrow(model)
        self.engine = loan.result() if loan.done() else await asyncio.wrap_future(loan)
        self.tokenizer = self.engine.tokenizer

    def adapter(self, model: str | None) -> str | None:
        """The adapter that a request's `model` names, or None for the served model."""
        own_names = (None, "", self.model_name, *self.model.aliases)
        if model not in (*own_names, *self.engine.adapter_names):
            raise UnknownModelError(f"the model {model!r:.200} is not served here: see /v1/models", "model")
        self.visit.notes["model"] = model or self.model_name
        return None if model in own_names else model

    def ignore(self, names: Sequence[str]) -> None:
        """Report what the request holds that we do not know, and therefore leave out."""
        if not (shown := list(dict.fromkeys(names))[:_MOST_NAMED]):
            return
        if self.settings.strict_fields:
            listed = ", ".join(map(harmless_text, shown))
            raise InvalidRequestError(
                f"{listed}: unknown, or not supported (--strict-fields)", shown[0][:200]
            )
        for name in map(harmless_text, shown[: _MOST_NAMED - len(self._ignored)]):
            self._ignored[name] = None
            self._log_once(f"{self.path} ignores {name}, which it does not know (see --strict-fields)")
        self.visit.headers[IGNORED_HEADER] = ", ".join(self._ignored)

    def warn(self, message: str) -> None:
        """Tell the client, and once the log, that the reply is probably not what was meant."""
        self.visit.headers[WARNING_HEADER] = message
        self._log_once(f"{self.path}: {message}")

    def _log_once(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(message)
            log.warning("%s", message)

    async def over_body(self, work: Callable[[], T]) -> T:
        """Do work that grows with the body: at once if that is small, else on a thread."""
        return await asyncio.to_thread(work) if self._large else work()

    async def plain_prompts(
        self, prompts: Sequence[str | list[int]], images: Sequence[Sequence[str]] = (), **options: Any
    ) -> list[Prompt]:
        """`Prompter.plain` for each text or id list. `images`, if given, has a list for each."""

        def make_all() -> list[Prompt]:
            made, limit = [], self.engine.max_model_len
            for index, (prompt, own) in enumerate(zip(prompts, images or [()] * len(prompts), strict=True)):
                made.append(self.engine.prompter.plain(prompt, own, **options))
                # The engine would refuse it too, but only after all the others had been tokenised.
                if len(prompts) > 1 and len(made[-1].ids) > limit and not options.get("any_length"):
                    found = f"prompt {index} has {len(made[-1].ids)} tokens"
                    raise ContextLengthError(f"{found}, but the maximum context length is {limit}", "prompt")
            return made

        references = [image for own in images for image in own]
        if references or any(isinstance(prompt, str) for prompt in prompts):
            return await self.threads.run(make_all, references, self._body_bytes)
        return make_all()

    async def prepare_chat(
        self, read: Callable[[], ChatRequest], any_length: bool = False, keep_last: int | None = None
    ) -> PreparedChat:
        """`read` is the dialect's translation of its body."""
        chat = await self.over_body(read)
        # Each takes a token at least, and the template is slow to find that out.
        if len(chat.messages) > (limit := self.engine.max_model_len) and not any_length:
            found = f"there are {len(chat.messages)} messages"
            raise ContextLengthError(f"{found}, but the maximum context length is {limit}", "messages")
        references = await self.over_body(lambda: image_references(chat.messages))
        return await self.threads.run(
            lambda: self.engine.prompter.prepare(chat, any_length=any_length, keep_last=keep_last),
            references,
            self._body_bytes,
        )

    async def chat_request(self, chat: PreparedChat, sampling: SamplingParams, **target: Any) -> Request:
        self.engine.require_task("generate")
        grammar = await self.threads.compile(chat.grammar) if chat.constrained else None
        return chat.request(sampling, grammar, **target)

    async def start(self, requests: Sequence[Request]) -> Call:
        """Start a call that is aborted when this HTTP request ends, however it ends."""
        if self._large or sum(len(request.prompt_ids) for request in requests) > _MANY_IDS:
            return await asyncio.to_thread(self._submit, requests)
        return self._submit(requests)

    async def complete(self, requests: Sequence[Request]) -> list[Completion]:
        return await self.collect(await self.start(requests))

    async def collect(self, call: Call) -> list[Completion]:
        completions = await call.completions()
        self.usage = lambda: Usage.of(completions)
        return completions

    def _submit(self, requests: Sequence[Request]) -> Call:
        self._calls.append(call := self.engine.submit(requests))
        if self._closed:  # the client left while a thread checked its requests
            call.abort()
        return call

    def close(self) -> None:
        self._closed = True
        if self.usage:
            self.visit.notes |= self.usage()._asdict()
        for call in self._calls:
            call.abort()
        if self.loan:
            self.lender.give_back(self.model, self.loan)
