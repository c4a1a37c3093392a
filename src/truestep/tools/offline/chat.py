"""The terminal chat. Only replies go to standard output, so that a pipe gets nothing else."""

import asyncio
import base64
import io
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from PIL import Image
from pydantic_core import to_json

from truestep.errors import InvalidRequestError, TruestepError, printable
from truestep.net.replies import EventReader, Json, PeerError, error_in
from truestep.tools.offline.endpoint import ApiEndpoint, chat_models

FENCE = '"""'
HELP = f"""\
/image PATH [TEXT]  attach an image to the next message, or to TEXT
/model [NAME]       list the chat models, or go on with another
/clear              start a new conversation
/exit               leave; so does Ctrl-D
{FENCE}                 start and end a message of several lines
Ctrl-C              stop a reply"""


class ChatSession:
    """A chat's history, and the request that continues it."""

    def __init__(self, endpoint: ApiEndpoint, system: str | None, options: Json) -> None:
        self.endpoint = endpoint
        self.options = options
        self._opening: list[Json] = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Json] = []
        self._images: list[Json] = []

    def clear(self) -> None:
        self._turns, self._images = [], []

    async def choose_model(self, name: str) -> None:
        try:
            self.options["model"] = await self.endpoint.chat_model(name)
        finally:
            await self.endpoint.disconnect()

    async def describe_models(self) -> str:
        """A line for each model that can chat, with the current one marked."""
        try:
            models = await self.endpoint.models(None)
        finally:
            await self.endpoint.disconnect()
        lines = []
        for name in chat_models(models):
            mark = "*" if name == self.options["model"] else " "
            lines.append(
                f"{mark} {name} (takes images)" if models[name].get("takes_images") else f"{mark} {name}"
            )
        return "\n".join(lines)

    def attach(self, path: Path) -> None:
        """Add an image to the next message. It travels in the request: a server cannot see our files."""
        try:
            data = path.read_bytes()
            with Image.open(io.BytesIO(data)) as image:
                kind = image.get_format_mimetype() or "image/unknown"
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            reason = getattr(error, "strerror", None) or "it is not an image that can be read"
            raise InvalidRequestError(f"cannot attach {path}: {reason}") from None
        url = f"data:{kind};base64,{base64.b64encode(data).decode()}"
        self._images.append({"type": "image_url", "image_url": {"url": url}})

    async def ask(self, text: str, show: Callable[[str, bool], None]) -> str | None:
        """Pass `show` each piece of the reply, and whether it is thinking. Returns the finish reason.

        A reply that is cut short stays in the history; a message that got none does not.
        """
        images, self._images = self._images, []
        message = {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}
        body = {**self.options, "messages": [*self._opening, *self._turns, message], "stream": True}
        answer, finish_reason = "", None
        try:
            async with self.endpoint.request("/v1/chat/completions", to_json(body)) as reply:
                if reply.status != 200:
                    raise InvalidRequestError((await self.endpoint.read_whole(reply)).error["message"])
                reader = EventReader()
                async for event in reader.read(reply.pieces):
                    if event.get("error"):
                        raise PeerError(error_in(event)["message"])
                    for choice in event.get("choices") or ():
                        delta, finish_reason = choice.get("delta") or {}, choice.get("finish_reason")
                        if thought := delta.get("reasoning_content") or delta.get("reasoning"):
                            show(thought, True)
                        if piece := delta.get("content"):
                            answer += piece
                            show(piece, False)
            if not reader.done:
                raise PeerError("the reply broke off")
        finally:
            if answer or finish_reason:
                self._turns += [message, {"role": "assistant", "content": answer}]
            await self.endpoint.disconnect()  # the loop stops while the user types
        return finish_reason


class TerminalChat:
    def __init__(self, conversation: ChatSession, runner: asyncio.Runner) -> None:
        self._conversation = conversation
        self._runner = runner
        self._interactive = sys.stdin.isatty()
        self._thinking: bool | None = None  # None until a reply has begun
        for stream in (sys.stdin, sys.stdout):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="replace")

    def run(self) -> None:
        if self._interactive:
            with suppress(ImportError):
                import readline  # noqa: F401  (gives `input` line editing and history)
            _note(f"Chatting with {self._conversation.options['model']}. /help lists the commands.")
        while True:
            try:
                if not self._take(input("\n> " if self._interactive else "").lstrip("\ufeff").strip()):
                    return
            except EOFError:
                _note("", end="\n" if self._interactive else "")
                return
            except (KeyboardInterrupt, TruestepError) as error:
                if not self._interactive:
                    raise  # a script must not go on with half a conversation
                _note(f"error: {error}" if isinstance(error, TruestepError) else "\n(Ctrl-D leaves)")

    def _read_to_fence(self, text: str) -> str:
        try:
            while not text.rstrip().endswith(FENCE):
                text += "\n" + input(". " if self._interactive else "")
        except EOFError:
            raise InvalidRequestError(f"the message has no closing {FENCE}, so it was not sent") from None
        return text.rstrip().removesuffix(FENCE).strip("\n")

    def _take(self, text: str) -> bool:
        """Act on what was typed, and say whether to go on."""
        command, _, rest = text.partition(" ")
        if command in ("/exit", "/quit", "/bye"):
            return False
        if text.startswith(FENCE):
            self._ask(self._read_to_fence(text.removeprefix(FENCE)))
        elif command == "/help":
            _note(HELP)
        elif command == "/clear":
            self._conversation.clear()
        elif command == "/model" and rest.strip():
            self._runner.run(self._conversation.choose_model(rest.strip()))
            _note(f"Chatting with {rest.strip()}.")
        elif command in ("/model", "/models"):
            _note(self._runner.run(self._conversation.describe_models()))
        elif command == "/image":
            path, question = _split_path(rest.strip())
            self._conversation.attach(path)
            _note(f"Attached {path}")
            self._ask(question)
        elif text.startswith("/") and text[1:].isalpha():
            raise InvalidRequestError(f"there is no command {text}: see /help")
        else:
            self._ask(text)
        return True

    def _ask(self, text: str) -> None:
        if not text:
            return
        try:
            finish_reason = self._runner.run(self._conversation.ask(text, self._show))
        except KeyboardInterrupt:
            if not self._interactive:
                raise
            finish_reason = "interrupt"
        finally:
            if self._thinking is not None:
                print(file=sys.stderr if self._thinking else sys.stdout, flush=True)
            self._thinking = None
        if finish_reason == "interrupt":
            _note("(stopped)")
        elif finish_reason == "length":
            _note("(cut off by --max-tokens or the end of the context; /clear starts again)")

    def _show(self, piece: str, thinking: bool) -> None:
        if self._thinking and not thinking:
            _note("")
        self._thinking = thinking
        if thinking:
            _note(piece, end="")
        else:
            print(printable(piece), end="", flush=True)


def _note(text: str, end: str = "\n") -> None:
    dim = "\x1b[2m{}\x1b[0m" if sys.stderr.isatty() else "{}"
    print(dim.format(printable(text)), end=end, file=sys.stderr, flush=True)


def _split_path(text: str) -> tuple[Path, str]:
    """A path, quoted or escaped as a terminal pastes a dropped file, and the words after it."""
    if not text:
        raise InvalidRequestError("/image needs a path")
    with suppress(OSError, RuntimeError):
        if (whole := Path(text).expanduser()).is_file():
            return whole, ""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters = True, ""
    try:
        return Path(next(words)).expanduser(), words.instream.read().strip()  # type: ignore[call-arg]
    except (ValueError, RuntimeError) as error:
        raise InvalidRequestError(f"cannot read the path in {text!r}: {error}") from None
