"""Qwen-VL: one placeholder for each cell of a grid, with rope positions in time, height and width."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from truestep.errors import InvalidRequestError
from truestep.images import Image, PlacedImage
from truestep.scores import Ints
from truestep.text.tokenizer import Tokenizer
from truestep.vision.layouts.base import Options, boolean, refuse, refuse_unknown, resampling, whole

# The most that Qwen's own checkpoints resize to. Preprocessing that many takes about 1 GiB.
MAX_PIXELS = 4096 * 4096

# The processor's `size` holds counts of pixels, whatever its keys say.
_ALIASES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


class GridLayout:
    fewer_patches = "lower max_pixels (and min_pixels, if it is higher) in mm_processor_kwargs"

    def __init__(self, processor: Any, config: Any, tokenizer: Tokenizer) -> None:
        self._placeholder: int = config.image_token_id
        self._cell: int = processor.patch_size * processor.merge_size
        self._cell_patches: int = processor.merge_size**2
        size = {edge: processor.size[edge] for edge in sorted(_ALIASES.values())}
        self._max_pixels: int = max(MAX_PIXELS, *size.values())
        self.defaults: Options = {
            "do_resize": bool(processor.do_resize),
            "resample": int(processor.resample),
            "size": size,
        }

    def override(self, options: Options, changes: Options) -> Options:
        refuse_unknown(changes, [*self.defaults, *_ALIASES])
        size = changes.get("size", {})
        if not isinstance(size, Mapping) or not set(size) <= set(_ALIASES.values()):
            refuse("size", "an object with shortest_edge, longest_edge or both", size)
        size = {edge: whole(f"size.{edge}", size[edge], 1, self._max_pixels) for edge in size}
        for alias, edge in _ALIASES.items():
            if alias in changes:
                size[edge] = whole(alias, changes[alias], 1, self._max_pixels)
        merged = {**options, **changes}
        return {
            "do_resize": boolean("do_resize", merged["do_resize"]),
            "resample": resampling(merged["resample"]),
            "size": {**options["size"], **size},
        }

    def runs(self, image: Image) -> tuple[int, int]:
        rows, columns = self._grid(image)
        return 1, rows * columns

    def patches(self, image: Image) -> int:
        return self.runs(image)[1] * self._cell_patches

    def expansion(self, image: Image) -> list[int]:
        return [self._placeholder] * self.runs(image)[1]

    def rope_positions(self, length: int, images: Sequence[PlacedImage]) -> Ints:
        positions = np.empty((length, 3), np.int32)
        done = following = 0
        for placed in images:
            start = int(placed.positions[0])
            positions[done:start] = following + np.arange(start - done)[:, None]
            following += start - done
            rows, columns = self._grid(placed.image)
            done = start + rows * columns
            positions[start:done] = following + np.indices((1, rows, columns)).reshape(3, -1).T
            following += max(rows, columns)
        positions[done:] = following + np.arange(length - done)[:, None]
        return positions

    def _grid(self, image: Image) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        height, width, size = image.height, image.width, image.options["size"]
        if image.options["do_resize"]:
            try:
                height, width = smart_resize(
                    height, width, self._cell, size["shortest_edge"], size["longest_edge"]
                )
            except ValueError as error:
                raise InvalidRequestError(
                    f"this model cannot take a {width}×{height} image: {error}"
                ) from None
        elif height % self._cell or width % self._cell or height * width > self._max_pixels:
            raise InvalidRequestError(
                f"the image is {width}×{height}: with do_resize false, its sides must be multiples of "
                f"{self._cell}, and it may have {self._max_pixels} pixels"
            )
        return height // self._cell, width // self._cell
