"""What a layout must answer, and the checks on options that layouts share."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Protocol

from truestep.errors import InvalidRequestError
from truestep.images import Image, PlacedImage
from truestep.scores import Ints

Options = Mapping[str, Any]


class Layout(Protocol):
    """Predicts, from an image's size and options alone, what transformers' processor makes of it."""

    defaults: Options  # the checkpoint's, with every option present
    fewer_patches: str  # what a caller can do about too many

    def override(self, options: Options, changes: Options) -> Options:
        """`options` with a caller's `changes`, checked, and spelled in one way."""

    def runs(self, image: Image) -> tuple[int, int]:
        """How many runs of placeholders the image takes, and their length. Refuses one it cannot take."""

    def patches(self, image: Image) -> int:
        """How many of the image's patches attend together."""

    def expansion(self, image: Image) -> list[int]:
        """The ids that replace the image's one placeholder."""

    def rope_positions(self, length: int, images: Sequence[PlacedImage]) -> Ints | None:
        """See `Prompt.rope_positions`."""


def refuse(name: str, expected: str, value: object) -> NoReturn:
    raise InvalidRequestError(
        f"mm_processor_kwargs.{name} must be {expected}, not {value!r:.80}", f"mm_processor_kwargs.{name}"
    )


def refuse_unknown(changes: Options, known: Sequence[str]) -> None:
    for name in changes:
        if name not in known:
            raise InvalidRequestError(
                f"mm_processor_kwargs has no option {name!r:.50} for this model: use {', '.join(known)}",
                "mm_processor_kwargs",
            )


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        refuse(name, "true or false", value)
    return value


def whole(name: str, value: object, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        refuse(name, f"a whole number from {lowest} to {highest}", value)
    return int(value)


def resampling(value: object) -> int:
    """One of Pillow's six filters."""
    return whole("resample", value, 0, 5)
