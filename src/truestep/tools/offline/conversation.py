"""A chat's history, and the request that continues it."""

import base64
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic_core import to_json

from truestep.errors import InvalidRequestError
from truestep.tools.offline.endpoint import Endpoint, UnavailableError, check_key, error_of

Json = dict[str, Any]


class Conversation:
    def __init__(self, endpoint: Endpoint, system: str | None, options: Json) -> None:
        self.endpoint = endpoint
        self.options = options
        self._opening: list[Json] = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Json] = []
        self._images: list[Json] = []

    def clear(self) -> None:
        self._turns, self._images = [], []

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
                check_key(self.endpoint, reply.status)
                if reply.status != 200:
                    raise InvalidRequestError(error_of(reply.status, await reply.json())[1])
                async for event in reply.events():
                    if event.get("error"):
                        raise UnavailableError(error_of(500, event)[1])
                    for choice in event.get("choices") or ():
                        delta, finish_reason = choice.get("delta") or {}, choice.get("finish_reason")
                        if thought := delta.get("reasoning_content") or delta.get("reasoning"):
                            show(thought, True)
                        if piece := delta.get("content"):
                            answer += piece
                            show(piece, False)
        finally:
            if answer or finish_reason:
                self._turns += [message, {"role": "assistant", "content": answer}]
            await self.endpoint.disconnect()  # the loop stops while the user types
        return finish_reason
