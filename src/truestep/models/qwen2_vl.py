"""Qwen2-VL's tower: layer norms, plain MLPs and no windows. Its text model is Qwen2.5-VL's."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from truestep.backends.protocol import Ops, Rope, Rows
from truestep.checkpoints.weights import Weights
from truestep.models import qwen_vision
from truestep.models.blocks import LayerNorm, PlainMlp
from truestep.models.checks import require_neutral, require_sizes
from truestep.models.qwen_vision import EPS, VISION
from truestep.models.tower import Patches, Pixels, Tower, TowerLayer, chain_stage


class QuickGeluMlp(PlainMlp):
    """Quick GELU is `x * sigmoid(1.702 * x)`."""

    def __call__(self, ops: Ops, x: Rows, add: Rows | None = None) -> Rows:
        hidden = self.up(ops, x)
        return self.down(ops, ops.activate(ops.scale(hidden, 1.702), self.activation, times=hidden), add)


def load_tower(config: Any, weights: Weights) -> Tower:
    require_sizes(config.vision_config, "embed_dim", "mlp_ratio", "hidden_size")
    require_neutral(config.vision_config, {"hidden_act": "quick_gelu"})
    vision = _in_later_terms(config.vision_config)
    qwen_vision.check_tower(vision, config.text_config)
    width, unit, rope = vision.hidden_size, vision.spatial_merge_size**2, qwen_vision.tower_rope(vision)
    stages = [qwen_vision.load_patch_stage(vision, weights, bias=False)]
    for index in range(vision.depth):
        stages.append(_load_layer(vision, weights, f"{VISION}.blocks.{index}", rope).stage())
    merged = width * unit
    norm = LayerNorm.load(weights, f"{VISION}.merger.ln_q", width, EPS)
    mlp = qwen_vision.load_merger_mlp(vision, weights)
    return Tower(
        width=vision.out_hidden_size,
        patch_width=width,
        patches_per_token=unit,
        cut=partial(_cut, vision),
        stages=[*stages, chain_stage(width, norm), chain_stage(merged, mlp, part=0)],
    )


def _in_later_terms(vision: Any) -> SimpleNamespace:
    """Its sizes under the names that Qwen's later towers have for them."""
    sizes = {
        "hidden_size": vision.embed_dim,
        "intermediate_size": vision.embed_dim * vision.mlp_ratio,
        "out_hidden_size": vision.hidden_size,
    }
    return SimpleNamespace(**vision.to_dict() | sizes)


def _load_layer(vision: Any, weights: Weights, prefix: str, rope: Rope) -> TowerLayer:
    width = vision.hidden_size
    widths = (width, vision.intermediate_size, width)
    return TowerLayer(
        width=width,
        attention_norm=LayerNorm.load(weights, f"{prefix}.norm1", width, EPS),
        attention=qwen_vision.load_attention(vision, weights, f"{prefix}.attn"),
        mlp_norm=LayerNorm.load(weights, f"{prefix}.norm2", width, EPS),
        mlp=QuickGeluMlp(weights, f"{prefix}.mlp", ("fc1", "fc2"), widths, "sigmoid"),
        rope=rope,
    )


def _cut(vision: Any, image: Pixels) -> list[Patches]:
    grid = qwen_vision.read_grid(vision, image)
    return [Patches(rows=grid.pixels, rope_positions=grid.positions)]
