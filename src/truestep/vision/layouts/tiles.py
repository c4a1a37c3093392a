"""SmolVLM and Idefics3: square tiles row by row, then the whole image shrunk to one more tile."""

from collections.abc import Mapping, Sequence
from typing import Any

from truestep.errors import CheckpointError, InvalidRequestError
from truestep.images import Image, PlacedImage
from truestep.text.tokenizer import Tokenizer
from truestep.vision.layouts.base import Options, boolean, refuse, refuse_unknown, resampling, whole

# The processor never resizes to a longer side than this.
MAX_SIDE = 4096

_BORDER = "<fake_token_around_image>"


class TileLayout:
    fewer_patches = "this model's tiles have one size, so raise the limit"

    def __init__(self, processor: Any, config: Any, tokenizer: Tokenizer) -> None:
        # As special tokens, the two ends of an expansion never merge with the text beside them. So putting
        # its ids in place of a placeholder gives what the processor gets by expanding the text.
        if not tokenizer.stands_alone(_BORDER):
            raise CheckpointError(f"the tokenizer has no special token {_BORDER}")
        self._tokenizer = tokenizer
        self._placeholder = tokenizer.token_text(config.image_token_id)
        self._tile: int = processor.max_image_size["longest_edge"]
        self._tile_patches: int = (self._tile // config.vision_config.patch_size) ** 2
        self._tile_tokens: int = (self._tile // config.vision_config.patch_size // config.scale_factor) ** 2
        self.defaults: Options = {
            "do_image_splitting": bool(processor.do_image_splitting),
            "do_resize": bool(processor.do_resize),
            "max_image_size": {"longest_edge": self._tile},
            "resample": int(processor.resample),
            "size": dict(processor.size),
        }

    def override(self, options: Options, changes: Options) -> Options:
        refuse_unknown(changes, list(self.defaults))
        merged = {**options, **changes}
        # A tile of another size would not give the number of embeddings that the processor makes room for.
        if merged["max_image_size"] != (tile := {"longest_edge": self._tile}):
            refuse("max_image_size", f"the model's own tile size, {tile}", merged["max_image_size"])
        size = merged["size"]
        if not isinstance(size, Mapping) or set(size) not in ({"longest_edge"}, {"height", "width"}):
            refuse("size", "an object with longest_edge, or with height and width", size)
        longest = max(MAX_SIDE, *self.defaults["size"].values())
        return {
            "do_image_splitting": boolean("do_image_splitting", merged["do_image_splitting"]),
            "do_resize": boolean("do_resize", merged["do_resize"]),
            "max_image_size": tile,
            "resample": resampling(merged["resample"]),
            "size": {side: whole(f"size.{side}", size[side], 1, longest) for side in sorted(size)},
        }

    def runs(self, image: Image) -> tuple[int, int]:
        rows, columns = self._split(image)
        return rows * columns + 1, self._tile_tokens

    def patches(self, image: Image) -> int:
        return self._tile_patches

    def expansion(self, image: Image) -> list[int]:
        rows, columns = self._split(image)
        tile = self._placeholder * self._tile_tokens
        lines = [
            "".join(f"{_BORDER}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        overview = f"{_BORDER}<global-img>{tile}{_BORDER}"
        # Tokenised as one text: the two newlines before the overview may be one token.
        text = "\n".join([*lines, "", overview]) if lines else overview
        return self._tokenizer.encode(text, add_special_tokens=False)

    def rope_positions(self, length: int, images: Sequence[PlacedImage]) -> None:
        return None

    def _split(self, image: Image) -> tuple[int, int]:
        """Rows and columns of tiles; none if the overview is all there is.

        The floating-point steps are the processor's, since their rounding can change the count.
        """
        if not image.options["do_image_splitting"]:
            return 0, 0
        height, width = image.height, image.width
        if image.options["do_resize"]:
            height, width = _resized(height, width, image.options["size"])
        elif max(height, width) > MAX_SIDE:
            raise InvalidRequestError(
                f"the image is {width}×{height}: with do_resize false, a side may have {MAX_SIDE} pixels"
            )
        height, width = _with_longest(height, width, self._tiles(max(height, width)) * self._tile)
        rows, columns = self._tiles(height), self._tiles(width)
        if not rows or not columns:
            raise InvalidRequestError(f"the image is too thin to split: it is {image.width}×{image.height}")
        return (rows, columns) if rows * columns > 1 else (0, 0)

    def _tiles(self, pixels: int) -> int:
        return -(-pixels // self._tile)


def _resized(height: int, width: int, size: Mapping[str, int]) -> tuple[int, int]:
    if "longest_edge" not in size:
        return size["height"], size["width"]
    wide = width >= height
    height, width = _with_longest(height, width, size["longest_edge"])
    height, width = (height + height % 2, width) if wide else (height, width + width % 2)
    height, width = max(height, 1), max(width, 1)
    if max(height, width) > MAX_SIDE:
        height, width = _with_longest(height, width, MAX_SIDE)
    return max(height, 1), max(width, 1)


def _with_longest(height: int, width: int, longest: int) -> tuple[int, int]:
    aspect = width / height
    return (int(longest / aspect), longest) if width >= height else (longest, int(longest * aspect))
