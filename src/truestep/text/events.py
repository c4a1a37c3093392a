"""What a chat reply holds, as a stream of typed events that no API's spelling has touched."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Text:
    """A piece of the answer."""

    text: str


@dataclass(frozen=True)
class Thinking:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    name: str
    freeform: bool = False  # the tool takes plain text, not JSON


@dataclass(frozen=True)
class Arguments:
    """A piece of the latest call's JSON, or of its plain input if the tool is free-form."""

    index: int
    text: str


Event = Text | Thinking | CallStart | Arguments


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    freeform: bool = False


@dataclass(frozen=True)
class Reply:
    """A reply's events, joined."""

    text: str
    thinking: str
    calls: list[ToolCall]

    @classmethod
    def of(cls, events: Iterable[Event]) -> Self:
        text, thinking = [], []
        calls: list[tuple[CallStart, list[str]]] = []
        for event in events:
            match event:
                case Text():
                    text.append(event.text)
                case Thinking():
                    thinking.append(event.text)
                case CallStart():
                    calls.append((event, []))
                case Arguments():
                    calls[-1][1].append(event.text)
        made = [ToolCall(start.name, "".join(pieces), start.freeform) for start, pieces in calls]
        return cls("".join(text), "".join(thinking), made)
