"""Idefics3 and SmolVLM: SigLIP over square tiles, a pixel shuffle, and Llama."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.checkpoints.naming import Naming
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError, InvalidRequestError
from truestep.models.blocks import LayerNorm, Linear, PlainMlp, SelfAttention, bidirectional, find_activation
from truestep.models.checks import require_multiple, require_sizes
from truestep.models.llama import Llama
from truestep.models.tower import (
    Patches,
    Pixels,
    Stage,
    Tower,
    TowerLayer,
    chain_stage,
    merge_order,
    patch_stage,
)
from truestep.scores import Floats

VISION, CONNECTOR = "model.vision_model", "model.connector"
NAMING = Naming(base="model.", tower=(f"{VISION}.", f"{CONNECTOR}."))
SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_channels", "image_size", "patch_size"),
)


class Idefics3(Llama):
    prefix = "model.text_model"

    def check(self) -> None:
        if (kind := self.config.model_type) != "llama":
            raise CheckpointError(
                f"a text_config with model_type {kind!r} is not supported; it must be llama"
            )
        super().check()


def load_tower(config: Any, weights: Weights) -> Tower:
    require_sizes(config, "scale_factor")
    vision, merge, outputs = config.vision_config, config.scale_factor, config.text_config.hidden_size
    cutter, stages = load_siglip(vision, weights, VISION, merge)
    merged = vision.hidden_size * merge**2
    projection = Linear.load(weights, f"{CONNECTOR}.modality_projection", {"proj": outputs}, merged, False)
    return Tower(
        width=outputs,
        patch_width=vision.hidden_size,
        tile_patches=cutter.table_side**2,
        patches_per_token=merge**2,
        cut=cutter,
        stages=[*stages, chain_stage(merged, projection, part=0)],
    )


def load_siglip(vision: Any, weights: Weights, prefix: str, merge: int) -> tuple["TileCutter", list[Stage]]:
    """Up to its last norm. The `merge` × `merge` patches of each token come together."""
    require_sizes(vision, *SIZES)
    require_multiple(vision, "hidden_size", "num_attention_heads")
    width, patch = vision.hidden_size, vision.patch_size
    side, kernel = vision.image_size // patch, (vision.num_channels, patch, patch)
    convolution = Linear.load_convolution(
        weights, f"{prefix}.embeddings.patch_embedding", width, kernel, True
    )
    positions = weights.host_table(f"{prefix}.embeddings.position_embedding", side**2, width)
    layers = [
        _load_layer(vision, weights, f"{prefix}.encoder.layers.{index}").stage()
        for index in range(vision.num_hidden_layers)
    ]
    norm = LayerNorm.load(weights, f"{prefix}.post_layernorm", width, vision.layer_norm_eps)
    stages = [
        patch_stage(convolution, vision.num_channels * patch**2, width),
        *layers,
        chain_stage(width, norm),
    ]
    return TileCutter(patch, merge, side, positions), stages


def _load_layer(vision: Any, weights: Weights, prefix: str) -> TowerLayer:
    width, eps = vision.hidden_size, vision.layer_norm_eps
    qkv = dict.fromkeys(("q_proj", "k_proj", "v_proj"), width)
    widths, activation = (width, vision.intermediate_size, width), find_activation(vision.hidden_act)
    return TowerLayer(
        width=width,
        attention_norm=LayerNorm.load(weights, f"{prefix}.layer_norm1", width, eps),
        attention=SelfAttention(
            spec=bidirectional(width, vision.num_attention_heads),
            qkv=Linear.load(weights, f"{prefix}.self_attn", qkv, width, True),
            output=Linear.load(weights, f"{prefix}.self_attn", {"out_proj": width}, width, True),
        ),
        mlp_norm=LayerNorm.load(weights, f"{prefix}.layer_norm2", width, eps),
        mlp=PlainMlp(weights, f"{prefix}.mlp", ("fc1", "fc2"), widths, activation),
    )


@dataclass(frozen=True, eq=False)
class TileCutter:
    patch: int
    merge: int
    table_side: int
    positions: Floats  # [table_side², width]

    def __call__(self, image: Pixels) -> Iterator[Patches]:
        (tiles,) = image["pixel_values"]
        height, width = tiles.shape[2:]
        side = height // self.patch
        if height != width or side == 0 or side % self.merge:
            raise InvalidRequestError(
                f"a tile must be a square of a multiple of {self.merge} patches of {self.patch} pixels a "
                f"side, not {width} × {height} pixels: check max_image_size",
                "mm_processor_kwargs",
            )
        masks = image.get("pixel_attention_mask")
        for index, tile in enumerate(tiles):
            if masks is None or masks[0, index].all():
                yield self._cut_tile(tile, np.ones((side, side), np.bool_))
            elif (visible := self._grid(masks[:, index]).max(axis=(2, 3, 4)) > 0).any():
                yield self._cut_tile(tile, visible)

    def _cut_tile(self, tile: Floats, visible: NDArray[np.bool_]) -> Patches:
        y, x = merge_order(len(visible), len(visible), self.merge)
        places = self._spread(y, visible[:, 0]) * self.table_side + self._spread(x, visible[0])
        pixels, seen = self._grid(tile)[y, x].reshape(len(y), -1), visible[y, x]
        rows = np.concatenate([pixels, self.positions[np.where(seen, places, 0)]], axis=1, dtype=np.float32)
        return Patches(rows=rows, visible=None if seen.all() else seen)

    def _grid(self, tile: NDArray[Any]) -> NDArray[Any]:
        """[rows, columns, channels, patch, patch]. Like the convolution, it drops a partial patch."""
        side = tile.shape[1] // self.patch
        whole = tile[:, : side * self.patch, : side * self.patch]
        return whole.reshape(-1, side, self.patch, side, self.patch).transpose(1, 3, 0, 2, 4)

    def _spread(self, indices: NDArray[np.intp], visible: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Stretch the visible patches over the table, in float32 because transformers' rounding shows."""
        step = 1 / self.table_side
        boundaries = (step + step * np.arange(self.table_side - 1)).astype(np.float32)
        fractions = indices.astype(np.float32) * (np.float32(1) / np.float32(max(1, visible.sum())))
        return np.searchsorted(boundaries, fractions, side="right")
