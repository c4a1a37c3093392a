"""Qwen3-VL: Qwen3 with interleaved rope axes, whose first layers also take features from inside the tower."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from truestep.backends.protocol import Rope
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models import qwen_vision
from truestep.models.blocks import LayerNorm, PlainMlp, find_activation
from truestep.models.checks import require_sizes
from truestep.models.decoder import Decoder
from truestep.models.dense import TEXT, Dense
from truestep.models.mixture import ROUTERS
from truestep.models.qwen3_moe import Qwen3Moe
from truestep.models.qwen_vision import EPS, VISION
from truestep.models.rope import Parameters, interleaved_rope
from truestep.models.tower import Patches, Pixels, Tower, TowerLayer, chain_stage
from truestep.scores import Floats

MLP = ("linear_fc1", "linear_fc2")
MIXTURE_NAMING = replace(qwen_vision.NAMING, exact=(ROUTERS,))


class Qwen3Vl(Dense):
    prefix = TEXT
    neutral: ClassVar = {"use_sliding_window": False}
    qk_norm = True

    def decoder(self) -> Decoder:
        deepstack = len(_tapped_layers(self.whole_config))
        return replace(super().decoder(), deepstack=deepstack)

    def make_rope(self, parameters: Parameters) -> Rope:
        parameters = {"mrope_section": [24, 20, 20], **parameters}
        return interleaved_rope(parameters, self.rope_width(parameters), self.config.max_position_embeddings)


class Qwen3VlMoe(Qwen3Vl, Qwen3Moe):
    neutral: ClassVar = {"use_sliding_window": False, "norm_topk_prob": True}
    renormalize = True


def _tapped_layers(config: Any) -> list[int]:
    tapped = list(getattr(config.vision_config, "deepstack_visual_indexes", ()))
    in_order = tapped == [index for index in range(config.vision_config.depth) if index in tapped]
    if not in_order or len(tapped) >= config.text_config.num_hidden_layers:
        raise CheckpointError(
            f"deepstack_visual_indexes must be layers of the tower, in order, and fewer than the decoder's "
            f"layers, not {tapped}"
        )
    return tapped


def load_tower(config: Any, weights: Weights) -> Tower:
    qwen_vision.check_tower(config.vision_config, config.text_config)
    vision, tapped = config.vision_config, _tapped_layers(config)
    require_sizes(vision, "num_position_embeddings")
    width, unit, rope = vision.hidden_size, vision.spatial_merge_size**2, qwen_vision.tower_rope(vision)
    merged = width * unit

    def load_merger(module: str, norm_width: int) -> tuple[LayerNorm, PlainMlp]:
        norm = LayerNorm.load(weights, f"{VISION}.{module}.norm", norm_width, EPS)
        return norm, PlainMlp(
            weights, f"{VISION}.{module}", MLP, (merged, merged, vision.out_hidden_size), "gelu"
        )

    positions = weights.host_table(f"{VISION}.pos_embed", vision.num_position_embeddings, width)
    stages = [qwen_vision.load_patch_stage(vision, weights, bias=True, position_width=width)]
    for index in range(vision.depth):
        stages.append(_load_layer(vision, weights, f"{VISION}.blocks.{index}", rope).stage())
        if index in tapped:
            level = tapped.index(index)
            merger = load_merger(f"deepstack_merger_list.{level}", merged)
            stages.append(chain_stage(merged, *merger, part=1 + level))
    norm, mlp = load_merger("merger", width)
    stages += [chain_stage(width, norm), chain_stage(merged, mlp, part=0)]
    return Tower(
        width=vision.out_hidden_size * (1 + len(tapped)),
        patch_width=width,
        patches_per_token=unit,
        cut=partial(_cut, vision, positions),
        stages=stages,
    )


def _load_layer(vision: Any, weights: Weights, prefix: str, rope: Rope) -> TowerLayer:
    width, activation = vision.hidden_size, find_activation(vision.hidden_act)
    return TowerLayer(
        width=width,
        attention_norm=LayerNorm.load(weights, f"{prefix}.norm1", width, EPS),
        attention=qwen_vision.load_attention(vision, weights, f"{prefix}.attn"),
        mlp_norm=LayerNorm.load(weights, f"{prefix}.norm2", width, EPS),
        mlp=PlainMlp(weights, f"{prefix}.mlp", MLP, (width, vision.intermediate_size, width), activation),
        rope=rope,
    )


def _cut(vision: Any, positions: Floats, image: Pixels) -> list[Patches]:
    grid, side = qwen_vision.read_grid(vision, image), math.isqrt(len(positions))
    table = positions[: side**2].reshape(side, side, -1)
    by_column = _resize(_resize(table, grid.height).swapaxes(0, 1), grid.width)
    y, x = grid.positions[:, :2].T
    return [Patches(rows=np.hstack([grid.pixels, by_column[x, y]]), rope_positions=grid.positions)]


def _resize(table: Floats, count: int) -> Floats:
    """Interpolate linearly along the first axis, keeping both ends."""
    last = len(table) - 1
    places = np.arange(count, dtype=np.float32) * np.float32(last) / np.float32(max(1, count - 1))
    below = np.floor(places)
    share, first = (places - below)[:, None, None], below.astype(np.intp)
    return np.asarray(table[first] * (1 - share) + table[np.minimum(first + 1, last)] * share, np.float32)
