"""Qwen2.5-VL: a tower that mostly attends within windows, and Qwen2 with a rope section for each axis."""

from functools import partial
from typing import Any

import numpy as np

from truestep.backends.protocol import Rope
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models import qwen_vision
from truestep.models.blocks import GatedMlp, RmsNorm, find_activation
from truestep.models.checks import require_sizes
from truestep.models.dense import TEXT
from truestep.models.qwen2 import Qwen2
from truestep.models.qwen_vision import EPS, VISION
from truestep.models.rope import Parameters, sectioned_rope
from truestep.models.tower import Patches, Pixels, Tower, TowerLayer, chain_stage


class Qwen25Vl(Qwen2):
    prefix = TEXT

    def make_rope(self, parameters: Parameters) -> Rope:
        parameters = {"mrope_section": [16, 24, 24], **parameters}
        return sectioned_rope(parameters, self.rope_width(parameters), self.config.max_position_embeddings)


def load_tower(config: Any, weights: Weights) -> Tower:
    qwen_vision.check_tower(config.vision_config, config.text_config)
    vision = config.vision_config
    require_sizes(vision, "window_size")
    width, merge, rope = vision.hidden_size, vision.spatial_merge_size, qwen_vision.tower_rope(vision)
    window = vision.window_size // merge // vision.patch_size
    if window < 1:
        raise CheckpointError(f"window_size {vision.window_size} is smaller than one token's patches")
    merged = width * merge**2
    stages = [qwen_vision.load_patch_stage(vision, weights, bias=False)]
    for index in range(vision.depth):
        layer = _load_layer(vision, weights, f"{VISION}.blocks.{index}", rope)
        stages.append(layer.stage(windowed=index not in vision.fullatt_block_indexes))
    norm = RmsNorm.load(weights, f"{VISION}.merger.ln_q", width, EPS)
    mlp = qwen_vision.load_merger_mlp(vision, weights)
    return Tower(
        width=vision.out_hidden_size,
        patch_width=width,
        patches_per_token=merge**2,
        cut=partial(_cut, vision, window),
        stages=[*stages, chain_stage(merged, norm, mlp, part=0)],
    )


def _load_layer(vision: Any, weights: Weights, prefix: str, rope: Rope) -> TowerLayer:
    width, activation = vision.hidden_size, find_activation(vision.hidden_act)
    return TowerLayer(
        width=width,
        attention_norm=RmsNorm.load(weights, f"{prefix}.norm1", width, EPS),
        attention=qwen_vision.load_attention(vision, weights, f"{prefix}.attn"),
        mlp_norm=RmsNorm.load(weights, f"{prefix}.norm2", width, EPS),
        mlp=GatedMlp(weights, f"{prefix}.mlp", width, vision.intermediate_size, activation, True),
        rope=rope,
    )


def _cut(vision: Any, window: int, image: Pixels) -> list[Patches]:
    """Sort the patches by window, so that each window is a segment. Its side is `window` tokens."""
    grid, merge = qwen_vision.read_grid(vision, image), vision.spatial_merge_size
    y, x = grid.positions[:, :2].T // (window * merge)
    windows = y * (x.max() + 1) + x
    order = np.argsort(windows, kind="stable")
    patches = Patches(
        rows=grid.pixels[order],
        rope_positions=grid.positions[order],
        windows=np.bincount(windows).tolist(),
        token_order=np.argsort(order[:: merge**2]),
    )
    return [patches]
