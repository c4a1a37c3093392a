"""Finds stop strings in text that arrives piece by piece."""

from collections.abc import Sequence


class StopMatcher:
    """Passes text through until a stop string ends it.

    The match that ends earliest wins, and of those the longest. Any other rule would make the result
    depend on where the pieces were cut.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._initials = {stop[0] for stop in self._stops}
        self._longest = max(map(len, self._stops), default=0)
        self._held = ""

    def push(self, text: str, armed: bool = True) -> str:
        """The text that is now safe to send. Unless `armed`, a match that ends in `text` is plain text."""
        if not self._stops:
            return text
        if self.matched is not None:
            return ""
        seen, text = len(self._held), self._held + text
        if armed and (match := self._first_match(text, seen)):
            _, start, self.matched = match
            self._held = ""
            return text[:start]
        safe = self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The text held back for a match that never came."""
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str, seen: int) -> tuple[int, int, str] | None:
        """The end, start and string of the first match that ends beyond the `seen` characters."""
        starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
        return min(((start + len(stop), start, stop) for start, stop in starts if start >= 0), default=None)

    def _safe_length(self, text: str) -> int:
        # A start that fails here is sent and never tried again, so the cost is linear in the stream.
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if text[start] in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) and stop != tail for stop in self._stops):
                    return start
        return len(text)
