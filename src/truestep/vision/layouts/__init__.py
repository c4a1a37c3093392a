"""How each family of models lays an image out in a prompt, found by the `model_type` of its config."""

from collections.abc import Callable
from typing import Any

from truestep.text.tokenizer import Tokenizer
from truestep.vision.layouts.base import Layout
from truestep.vision.layouts.grid import GridLayout
from truestep.vision.layouts.tiles import TileLayout

# The name of transformers' image processor, and the layout, made from that processor and the model's config.
LAYOUTS: dict[str, tuple[str, Callable[[Any, Any, Tokenizer], Layout]]] = {
    "idefics3": ("Idefics3ImageProcessorPil", TileLayout),
    "smolvlm": ("SmolVLMImageProcessorPil", TileLayout),
    "qwen2_vl": ("Qwen2VLImageProcessorPil", GridLayout),
    "qwen2_5_vl": ("Qwen2VLImageProcessorPil", GridLayout),
    "qwen3_vl": ("Qwen2VLImageProcessorPil", GridLayout),
    "qwen3_vl_moe": ("Qwen2VLImageProcessorPil", GridLayout),
    "qwen3_5": ("Qwen2VLImageProcessorPil", GridLayout),
    "qwen3_5_moe": ("Qwen2VLImageProcessorPil", GridLayout),
}
