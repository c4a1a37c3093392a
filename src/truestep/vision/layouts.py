"""How each family of models lays an image out in a prompt."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from truestep.declarations import Checker
from truestep.errors import CheckpointError, InvalidRequestError
from truestep.images import ROPE_AXES, Image, PlacedImage
from truestep.scores import Ints
from truestep.text.tokenizer import Tokenizer

Options = Mapping[str, Any]

# The most that Qwen's own checkpoints resize to. Preprocessing that many takes about 1 GiB.
MAX_PIXELS = 4096 * 4096
# The `size` of Qwen's processor holds counts of pixels, whatever its keys say.
_ALIASES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
# Idefics3's processor never resizes to a longer side than this.
MAX_SIDE = 4096
_BORDER = "<fake_token_around_image>"
_BUDGETS = (70, 140, 280, 560, 1120)  # the values of max_soft_tokens that Gemma 4's processor takes
_LAST_FILTER = 5  # Pillow numbers its resampling filters from 0

_check = Checker(
    lambda message, name: InvalidRequestError(f"mm_processor_kwargs.{message}", f"mm_processor_kwargs.{name}")
)


class Layout(Protocol):
    """Predicts, from an image's size and options alone, what transformers' processor makes of it."""

    defaults: Options  # the checkpoint's, with every option present
    fewer_patches: str  # what a caller can do about too many
    marker: int | None = None  # what the chat template writes for an image, unless that is a placeholder
    margin: str = ""  # newlines on both sides of an expansion, which merge with those of the text beside it
    bidirectional: bool = False  # in the decoder, the tokens of a run attend to each other both ways
    text_through_processor: bool = True  # else the tokenizer's own template writes a chat without images

    def override(self, options: Options, changes: Options) -> Options:
        """`options` with a caller's `changes`, checked, and spelled in one way."""

    def runs(self, image: Image) -> tuple[int, int]:
        """How many runs of placeholders the image takes, and their length. Refuses one it cannot take."""

    def patches(self, image: Image) -> int:
        """How many of the image's patches attend together."""

    def scaled_down(self, options: Options, patches: int) -> Options:
        """The options under which an image has at most that many patches, if the layout has any."""

    def expansion(self, image: Image) -> list[int]:
        """The ids that replace the image's one placeholder."""

    def rope_positions(self, length: int, images: Sequence[PlacedImage]) -> Ints | None:
        """See `Prompt.rope_positions`."""


class GridLayout(Layout):
    """Qwen-VL: one placeholder for each cell of a grid, with rope positions in time, height and width."""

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
        _refuse_unknown(changes, [*self.defaults, *_ALIASES])
        size = changes.get("size", {})
        if not isinstance(size, Mapping) or not set(size) <= set(_ALIASES.values()):
            raise _check.error("size", "an object with shortest_edge, longest_edge or both", size)
        size = {edge: _check.integer(f"size.{edge}", size[edge], 1, self._max_pixels) for edge in size}
        for alias, edge in _ALIASES.items():
            if alias in changes:
                size[edge] = _check.integer(alias, changes[alias], 1, self._max_pixels)
        merged = {**options, **changes}
        return {
            "do_resize": _check.boolean("do_resize", merged["do_resize"]),
            "resample": _check.integer("resample", merged["resample"], 0, _LAST_FILTER),
            "size": {**options["size"], **size},
        }

    def runs(self, image: Image) -> tuple[int, int]:
        rows, columns = self._grid(image)
        return 1, rows * columns

    def patches(self, image: Image) -> int:
        return self.runs(image)[1] * self._cell_patches

    def scaled_down(self, options: Options, patches: int) -> Options:
        pixels = max(patches // self._cell_patches, 1) * self._cell**2
        return {**options, "size": {edge: min(count, pixels) for edge, count in options["size"].items()}}

    def expansion(self, image: Image) -> list[int]:
        return [self._placeholder] * self.runs(image)[1]

    def rope_positions(self, length: int, images: Sequence[PlacedImage]) -> Ints:
        positions = np.empty((length, ROPE_AXES), np.int32)
        done = following = 0
        for placed in images:
            start = int(placed.positions[0])
            positions[done:start] = following + np.arange(start - done)[:, None]
            following += start - done
            rows, columns = self._grid(placed.image)
            done = start + rows * columns
            positions[start:done] = following + np.indices((1, rows, columns)).reshape(ROPE_AXES, -1).T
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


class TileLayout(Layout):
    """SmolVLM and Idefics3: square tiles row by row, then the whole image shrunk to one more tile."""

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
        _refuse_unknown(changes, list(self.defaults))
        merged = {**options, **changes}
        # A tile of another size would not give the number of embeddings that the processor makes room for.
        if merged["max_image_size"] != (tile := {"longest_edge": self._tile}):
            raise _check.error(
                "max_image_size", f"the model's own tile size, {tile}", merged["max_image_size"]
            )
        size = merged["size"]
        if not isinstance(size, Mapping) or set(size) not in ({"longest_edge"}, {"height", "width"}):
            raise _check.error("size", "an object with longest_edge, or with height and width", size)
        longest = max(MAX_SIDE, *self.defaults["size"].values())
        return {
            "do_image_splitting": _check.boolean("do_image_splitting", merged["do_image_splitting"]),
            "do_resize": _check.boolean("do_resize", merged["do_resize"]),
            "max_image_size": tile,
            "resample": _check.integer("resample", merged["resample"], 0, _LAST_FILTER),
            "size": {side: _check.integer(f"size.{side}", size[side], 1, longest) for side in sorted(size)},
        }

    def runs(self, image: Image) -> tuple[int, int]:
        rows, columns = self._split(image)
        return rows * columns + 1, self._tile_tokens

    def patches(self, image: Image) -> int:
        return self._tile_patches

    def scaled_down(self, options: Options, patches: int) -> Options:
        return options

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


class SquareLayout(Layout):
    """Gemma 3: any image is stretched to one square."""

    fewer_patches = "this model's images have one size, so raise the limit"
    margin, bidirectional, text_through_processor = "\n\n", True, False

    def __init__(self, processor: Any, config: Any, tokenizer: Tokenizer) -> None:
        side = config.vision_config.image_size
        if not processor.do_resize or dict(processor.size) != {"height": side, "width": side}:
            raise ValueError(f"it must resize images to the tower's {side}×{side}")
        self.marker = config.boi_token_id
        self._tokens: int = config.mm_tokens_per_image
        self._expansion = _between_markers(config, self._tokens)
        self._patches: int = (side // config.vision_config.patch_size) ** 2
        self.defaults: Options = {"do_pan_and_scan": False, "resample": int(processor.resample)}

    def override(self, options: Options, changes: Options) -> Options:
        _refuse_unknown(changes, list(self.defaults))
        merged = {**options, **changes}
        if _check.boolean("do_pan_and_scan", merged["do_pan_and_scan"]):
            raise _check.error("do_pan_and_scan", "false (send crops as images of their own)", True)
        return {**merged, "resample": _check.integer("resample", merged["resample"], 0, _LAST_FILTER)}

    def runs(self, image: Image) -> tuple[int, int]:
        return 1, self._tokens

    def patches(self, image: Image) -> int:
        return self._patches

    def scaled_down(self, options: Options, patches: int) -> Options:
        return options

    def expansion(self, image: Image) -> list[int]:
        return self._expansion

    def rope_positions(self, length: int, images: Sequence[PlacedImage]) -> None:
        return None


class BudgetLayout(Layout):
    """Gemma 4: an image keeps its shape, and is scaled to fill a budget of tokens."""

    fewer_patches = "lower max_soft_tokens in mm_processor_kwargs"
    text_through_processor = False

    def __init__(self, processor: Any, config: Any, tokenizer: Tokenizer) -> None:
        if not processor.do_resize:
            raise ValueError("it must resize images")
        self.bidirectional = config.text_config.use_bidirectional_attention == "vision"
        self._config = config
        self._patch: int = processor.patch_size
        self._merge: int = processor.pooling_kernel_size
        self.defaults: Options = {
            "max_soft_tokens": processor.max_soft_tokens,
            "resample": int(processor.resample),
        }

    def override(self, options: Options, changes: Options) -> Options:
        _refuse_unknown(changes, list(self.defaults))
        merged = {**options, **changes}
        if (budget := merged["max_soft_tokens"]) not in _BUDGETS:
            raise _check.error("max_soft_tokens", f"one of {', '.join(map(str, _BUDGETS))}", budget)
        return {
            "max_soft_tokens": int(budget),
            "resample": _check.integer("resample", merged["resample"], 0, _LAST_FILTER),
        }

    def runs(self, image: Image) -> tuple[int, int]:
        return 1, self.patches(image) // self._merge**2

    def patches(self, image: Image) -> int:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        most = image.options["max_soft_tokens"] * self._merge**2
        height, width = get_aspect_ratio_preserving_size(
            image.height, image.width, self._patch, most, self._merge
        )
        return int(height * width // self._patch**2)

    def scaled_down(self, options: Options, patches: int) -> Options:
        fitting = (budget for budget in _BUDGETS if budget * self._merge**2 <= patches)
        return {**options, "max_soft_tokens": max(fitting, default=_BUDGETS[0])}

    def expansion(self, image: Image) -> list[int]:
        return _between_markers(self._config, self.runs(image)[1])

    def rope_positions(self, length: int, images: Sequence[PlacedImage]) -> None:
        return None


def _between_markers(config: Any, tokens: int) -> list[int]:
    return [config.boi_token_id, *[config.image_token_id] * tokens, config.eoi_token_id]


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


def _refuse_unknown(changes: Options, known: Sequence[str]) -> None:
    for name in changes:
        if name not in known:
            raise InvalidRequestError(
                f"mm_processor_kwargs has no option {name!r:.50} for this model: use {', '.join(known)}",
                "mm_processor_kwargs",
            )


# For each `model_type`: the name of transformers' image processor, and the layout that is made from it.
LAYOUTS: dict[str, tuple[str, Callable[[Any, Any, Tokenizer], Layout]]] = {
    "gemma3": ("Gemma3ImageProcessorPil", SquareLayout),
    "gemma4": ("Gemma4ImageProcessorPil", BudgetLayout),
    # Its own processor needs torchvision, and only joins this one's patches, as our tower does.
    "gemma4_unified": ("Gemma4ImageProcessorPil", BudgetLayout),
    "idefics3": ("Idefics3ImageProcessorPil", TileLayout),
    "smolvlm": ("SmolVLMImageProcessorPil", TileLayout),
    "qwen2_vl": ("Qwen2VLImageProcessorPil", GridLayout),
    "qwen2_5_vl": ("Qwen2VLImageProcessorPil", GridLayout),
    "qwen3_vl": ("Qwen2VLImageProcessorPil", GridLayout),
    "qwen3_vl_moe": ("Qwen2VLImageProcessorPil", GridLayout),
    "qwen3_5": ("Qwen2VLImageProcessorPil", GridLayout),
    "qwen3_5_moe": ("Qwen2VLImageProcessorPil", GridLayout),
}
