"""A call's output as the Python interface streams it."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from truestep.engine.call import Call
from truestep.engine.served import ServedModel
from truestep.errors import EngineStoppedError
from truestep.request import Delta


class Stream:
    """Deltas as they are produced, for `for` or `async for`. Leaving the loop stops the work."""

    def __init__(self, engine: object, core: ServedModel, call: Call) -> None:
        self._engine = engine  # a dropped engine is closed
        self._core = core
        self._call = call
        self._closed = False

    def __iter__(self) -> Iterator[Delta]:
        with self._reading():
            for delta in self._call:
                if self._closed:
                    return
                yield delta

    async def __aiter__(self) -> AsyncIterator[Delta]:
        with self._reading():
            async for delta in self._call:
                if self._closed:
                    return
                yield delta

    def close(self) -> None:
        """Stop the work. Any reading, now or later, ends."""
        self._closed = True
        self._call.abort()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        self._core.require_own_process()
        try:
            yield
        except EngineStoppedError:
            if not self._closed:
                raise
        finally:
            self.close()
