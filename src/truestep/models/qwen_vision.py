"""What Qwen's towers share: whole images of any size, and rope in two dimensions."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.backends.protocol import Rope
from truestep.checkpoints.naming import Naming
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError, InvalidRequestError
from truestep.images import ROPE_AXES
from truestep.models.blocks import Linear, PlainMlp, SelfAttention, bidirectional
from truestep.models.checks import require_multiple, require_sizes
from truestep.models.dense import TEXT
from truestep.models.rope import axial_rope
from truestep.models.tower import Pixels, Stage, merge_order, patch_stage
from truestep.scores import Floats, Ints

VISION = "model.visual"
NAMING = Naming(base="model.", tower=(f"{VISION}.",), renamed={f"{VISION}.": "visual.", f"{TEXT}.": "model."})
EPS = 1e-6  # the config has no field for it
SIZES = (
    *("hidden_size", "intermediate_size", "depth", "num_heads", "out_hidden_size"),
    *("in_channels", "patch_size", "temporal_patch_size", "spatial_merge_size"),
)


@dataclass(frozen=True, eq=False)
class Grid:
    """An image's patches. The processor has already put those of each token together."""

    height: int
    width: int
    pixels: Floats
    positions: Ints  # each patch's row and column, as rope positions


def check_tower(vision: Any, text: Any) -> None:
    require_sizes(vision, *SIZES)
    require_multiple(vision, "hidden_size", "num_heads")
    if vision.out_hidden_size != text.hidden_size:
        raise CheckpointError("the tower's out_hidden_size must be the decoder's hidden_size")


def tower_rope(vision: Any) -> Rope:
    parameters = getattr(vision, "rope_parameters", None) or {"rope_type": "axial", "rope_theta": 10_000}
    return axial_rope(parameters, vision.hidden_size // vision.num_heads)


def load_patch_stage(vision: Any, weights: Weights, bias: bool, position_width: int = 0) -> Stage:
    kernel = _kernel(vision)
    convolution = Linear.load_convolution(
        weights, f"{VISION}.patch_embed.proj", vision.hidden_size, kernel, bias
    )
    return patch_stage(convolution, math.prod(kernel), position_width)


def load_attention(vision: Any, weights: Weights, prefix: str) -> SelfAttention:
    width = vision.hidden_size
    return SelfAttention(
        spec=bidirectional(width, vision.num_heads),
        qkv=Linear.load(weights, prefix, {"qkv": 3 * width}, width, True),
        output=Linear.load(weights, prefix, {"proj": width}, width, True),
    )


def load_merger_mlp(vision: Any, weights: Weights) -> PlainMlp:
    """Qwen2-VL's and Qwen2.5-VL's, which makes one token from a square of patches."""
    merged = vision.hidden_size * vision.spatial_merge_size**2
    sizes = (merged, merged, vision.out_hidden_size)
    return PlainMlp(weights, f"{VISION}.merger.mlp", ("0", "2"), sizes, "gelu")


def read_grid(vision: Any, image: Pixels) -> Grid:
    ((_, height, width),) = image["image_grid_thw"].tolist()
    pixels, merge = image["pixel_values"], vision.spatial_merge_size
    fits = pixels.size and pixels.shape == (height * width, math.prod(_kernel(vision)))
    if not fits or height % merge or width % merge:
        raise InvalidRequestError(
            "the image's patches do not fit the model: check patch_size, temporal_patch_size and merge_size",
            "mm_processor_kwargs",
        )
    positions = np.zeros((len(pixels), ROPE_AXES), np.int32)
    positions[:, 0], positions[:, 1] = merge_order(height, width, merge)
    return Grid(height, width, pixels.astype(np.float32, copy=False), positions)


def _kernel(vision: Any) -> tuple[int, ...]:
    return vision.in_channels, vision.temporal_patch_size, vision.patch_size, vision.patch_size
