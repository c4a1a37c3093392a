"""Gemma's towers. Each turns squares of patches into tokens, then normalises and projects them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.backends.cache import Attention
from truestep.backends.protocol import Activation, Ops, Rope, Rows
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError, InvalidRequestError
from truestep.images import ROPE_AXES
from truestep.models.blocks import Chain, LayerNorm, Linear, RmsNorm, RowWise, Scale, find_activation
from truestep.models.checks import require_multiple, require_sizes
from truestep.models.idefics3 import load_siglip
from truestep.models.rope import axial_rope
from truestep.models.tower import Patches, Pixels, Stage, Tower, chain_stage, merge_order, patch_stage
from truestep.scores import Floats, Ints

VISION, PROJECTOR, EMBEDDER = "model.vision_tower", "model.multi_modal_projector", "model.embed_vision"
GEMMA4_SIZES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "patch_size", "pooling_kernel_size", "position_embedding_size"),
)
UNIFIED = "model.vision_embedder"
UNIFIED_EPS = 1e-5  # of its layer norms: PyTorch's default
CHANNELS = 3


@dataclass(frozen=True)
class AveragePool:
    """A row holds this many patches, side by side."""

    patches: int

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        total = reduce(ops.add, ops.split(x, [x.width // self.patches] * self.patches))
        return ops.scale(total, 1 / self.patches)


def _undo_table_scale(config: Any) -> Scale:
    """The decoder scales up every row of its input, but an image's are meant to enter as they are."""
    return Scale(1 / math.sqrt(config.text_config.hidden_size))


def load_gemma3_tower(config: Any, weights: Weights) -> Tower:
    """SigLIP over one square."""
    vision, outputs = config.vision_config, config.text_config.hidden_size
    if vision.model_type != "siglip_vision_model":
        raise CheckpointError(f"the tower must be a siglip_vision_model, not {vision.model_type!r}")
    require_sizes(vision, "image_size", "patch_size")
    require_sizes(config, "mm_tokens_per_image")
    width, side, tokens = (
        vision.hidden_size,
        vision.image_size // vision.patch_size,
        config.mm_tokens_per_image,
    )
    merge = side // math.isqrt(tokens)
    if not merge or merge**2 * tokens != side**2:
        raise CheckpointError(
            f"mm_tokens_per_image {tokens} does not cut {side} × {side} patches into squares"
        )
    cutter, stages = load_siglip(vision, weights, VISION, merge)
    norm_weight = weights.vector({f"{PROJECTOR}.mm_soft_emb_norm.weight": width}, plus=1)
    projector = Chain(
        [
            AveragePool(merge**2),
            RmsNorm(norm_weight, vision.layer_norm_eps),
            Linear.load(weights, PROJECTOR, {"mm_input_projection": outputs}, width, bias=False),
            _undo_table_scale(config),
        ]
    )
    return Tower(
        width=outputs,
        patch_width=width,
        tile_patches=side**2,
        patches_per_token=merge**2,
        cut=lambda image: cutter({"pixel_values": image["pixel_values"][None]}),
        stages=[*stages, chain_stage(width * merge**2, projector, part=0)],
    )


@dataclass(frozen=True)
class Clip:
    least: float
    most: float

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        return ops.clip(x, self.least, self.most)


@dataclass(frozen=True, kw_only=True, eq=False)
class Gemma4TowerLayer:
    """Each matrix may clip its input to bounds of its own, so none are stacked."""

    width: int
    spec: Attention
    rope: Rope
    attention_norm: RowWise
    qkv: Sequence[RowWise]  # each with its norm
    output: RowWise  # with the norm after it, like `down`
    mlp_norm: RowWise
    gate: RowWise
    up: RowWise
    activation: Activation
    down: RowWise

    def __call__(self, ops: Ops) -> Rows:
        x, angles = ops.inputs(self.width), ops.rope_angles(self.rope)
        normed = self.attention_norm(ops, x)
        q, k, v = (projection(ops, normed) for projection in self.qkv)
        q, k = (ops.rope(each, angles, self.spec.head_dim) for each in (q, k))
        x = ops.add(x, self.output(ops, ops.attention(q, k, v, self.spec)))
        normed = self.mlp_norm(ops, x)
        hidden = ops.activate(self.gate(ops, normed), self.activation, times=self.up(ops, normed))
        return ops.add(x, self.down(ops, hidden))


@dataclass(frozen=True, eq=False)
class PlacedPatchCutter:
    """For a processor that gives patches, each with its column and row, and then padding at (-1, -1)."""

    merge: int
    pixels: int  # in a patch
    table: Floats  # [column or row, index, width]

    def __call__(self, image: Pixels) -> Iterator[Patches]:
        pixels, y, x = self.in_merge_order(image, self.table.shape[1])
        positions = np.zeros((len(y), ROPE_AXES), np.int32)
        positions[:, 0], positions[:, 1] = x, y
        inputs = [2 * pixels - 1, self.table[0, x] + self.table[1, y]]
        yield Patches(rows=np.hstack(inputs), rope_positions=positions)

    def in_merge_order(
        self, image: Pixels, longest: int
    ) -> tuple[Floats, NDArray[np.intp], NDArray[np.intp]]:
        """The patches, their rows and their columns. A side may have `longest` patches."""
        (pixels,), (places,) = image["pixel_values"], image["image_position_ids"]
        columns, rows = (places.max(axis=0) + 1).tolist()
        fits = pixels.shape[1] == self.pixels and max(rows, columns) <= longest
        if not fits or rows % self.merge or columns % self.merge:
            raise InvalidRequestError(
                f"the image's {columns} × {rows} patches do not fit the model: check max_soft_tokens, "
                "patch_size and pooling_kernel_size",
                "mm_processor_kwargs",
            )
        y, x = merge_order(rows, columns, self.merge)
        return pixels[y * columns + x].astype(np.float32, copy=False), y, x


class JoinedPatchCutter(PlacedPatchCutter):
    """Joins each token's patches into one larger patch, whose place the table is for."""

    def __call__(self, image: Pixels) -> Iterator[Patches]:
        merge, side = self.merge, math.isqrt(self.pixels // CHANNELS)
        pixels, y, x = self.in_merge_order(image, merge * self.table.shape[1])
        joined = pixels.reshape(-1, merge, merge, side, side * CHANNELS).swapaxes(2, 3)
        y, x = y[:: merge**2] // merge, x[:: merge**2] // merge
        yield Patches(rows=np.hstack([joined.reshape(len(y), -1), self.table[0, x] + self.table[1, y]]))


def load_unified_tower(config: Any, weights: Weights) -> Tower:
    """No layers at all: a token's pixels are projected straight into the decoder."""
    vision = config.vision_config
    require_sizes(vision, "patch_size", "pooling_kernel_size", "mm_embed_dim", "mm_posemb_size")
    merge, width, patch = vision.pooling_kernel_size, vision.mm_embed_dim, CHANNELS * vision.patch_size**2
    pixels = merge**2 * patch
    table = weights.host_array(f"{UNIFIED}.pos_embedding", vision.mm_posemb_size, 2, width)
    embed = Chain(
        [
            LayerNorm.load(weights, f"{UNIFIED}.patch_ln1", pixels, UNIFIED_EPS),
            Linear.load(weights, UNIFIED, {"patch_dense": width}, pixels, bias=True),
            LayerNorm.load(weights, f"{UNIFIED}.patch_ln2", width, UNIFIED_EPS),
        ]
    )

    def place(ops: Ops, x: Rows) -> Rows:
        patches, positions = ops.split(x, [pixels, width])
        return ops.add(embed(ops, patches), positions)

    norm = LayerNorm.load(weights, f"{UNIFIED}.pos_norm", width, UNIFIED_EPS)
    projector = _load_projector(config, weights, EMBEDDER, width)
    return Tower(
        width=config.text_config.hidden_size,
        patch_width=width // merge**2,  # its limit counts the patches before they are joined
        patches_per_token=1,
        cut=JoinedPatchCutter(merge, patch, table.swapaxes(0, 1)),
        stages=[chain_stage(pixels + width, place, norm, projector, part=0)],
    )


class Gemma4Tower:
    """Loads a tower that takes an image whole, at its own aspect ratio."""

    def __init__(self, config: Any, weights: Weights) -> None:
        self.config, self.vision, self.weights = config, config.vision_config, weights
        require_sizes(self.vision, *GEMMA4_SIZES)
        require_multiple(self.vision, "num_attention_heads", "num_key_value_heads")
        self.width: int = self.vision.hidden_size
        self.rope = axial_rope(self.vision.rope_parameters, self.vision.head_dim)

    @classmethod
    def load(cls, config: Any, weights: Weights) -> Tower:
        return cls(config, weights).tower()

    def tower(self) -> Tower:
        vision, weights, width, prefix = self.vision, self.weights, self.width, f"{VISION}.patch_embedder"
        merge, pixels = vision.pooling_kernel_size, CHANNELS * vision.patch_size**2
        table = weights.host_array(
            f"{prefix}.position_embedding_table", 2, vision.position_embedding_size, width
        )
        embedder = Linear.load(weights, prefix, {"input_proj": width}, pixels, bias=False)
        layers = [self._layer(f"{VISION}.encoder.layers.{i}") for i in range(vision.num_hidden_layers)]
        pool: list[RowWise] = [AveragePool(merge**2), Scale(math.sqrt(width))]
        if vision.standardize:
            pool.append(self._standardizer())
        projector = _load_projector(self.config, weights, EMBEDDER, width)
        return Tower(
            width=self.config.text_config.hidden_size,
            patch_width=width,
            patches_per_token=merge**2,
            cut=PlacedPatchCutter(merge, pixels, table),
            stages=[
                patch_stage(embedder, pixels, width),
                *map(Stage, layers),
                chain_stage(width * merge**2, *pool, projector, part=0),
            ],
        )

    def _layer(self, prefix: str) -> Gemma4TowerLayer:
        vision, width, inner = self.vision, self.width, self.vision.intermediate_size
        heads, kv_heads, head_dim = vision.num_attention_heads, vision.num_key_value_heads, vision.head_dim
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        values = self._linear(f"{attention}.v_proj", kv_heads * head_dim, width)
        output = self._linear(f"{attention}.o_proj", width, heads * head_dim)
        down = self._linear(f"{mlp}.down_proj", width, inner)
        return Gemma4TowerLayer(
            width=width,
            spec=Attention(heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=1.0, layer=None),
            rope=self.rope,
            attention_norm=self._norm(f"{prefix}.input_layernorm"),
            qkv=[
                self._turning_heads(f"{attention}.q", heads),
                self._turning_heads(f"{attention}.k", kv_heads),
                Chain([values, _unscaled_norm(self.weights, attention, head_dim, vision.rms_norm_eps)]),
            ],
            output=Chain([output, self._norm(f"{prefix}.post_attention_layernorm")]),
            mlp_norm=self._norm(f"{prefix}.pre_feedforward_layernorm"),
            gate=self._linear(f"{mlp}.gate_proj", inner, width),
            up=self._linear(f"{mlp}.up_proj", inner, width),
            activation=find_activation(vision.hidden_activation, "hidden_activation"),
            down=Chain([down, self._norm(f"{prefix}.post_feedforward_layernorm")]),
        )

    def _turning_heads(self, prefix: str, heads: int) -> RowWise:
        """Queries or keys, normalised.

        Each half of a head turns by itself. With its middle quarters swapped, a head has the pairs that the
        rope op turns, and scores stay the same.
        """
        head_dim = self.vision.head_dim
        order = np.arange(heads * head_dim, dtype=np.int32).reshape(heads, 2, 2, -1).swapaxes(1, 2).ravel()
        stored = self.weights.host_array(f"{prefix}_norm.weight", head_dim)
        norm = RmsNorm(
            self.weights.computed_vector(prefix, stored[order[:head_dim]]), self.vision.rms_norm_eps
        )
        return Chain([self._linear(f"{prefix}_proj", heads * head_dim, self.width, order), norm])

    def _linear(self, prefix: str, outputs: int, inputs: int, order: Ints | None = None) -> RowWise:
        module = f"{prefix}.linear"
        picks = None if order is None else {module: order}
        linear = Linear(self.weights.matrix({module: outputs}, inputs, picks=picks), None)
        if not self.vision.use_clipped_linears:
            return linear
        return Chain([self._clip(f"{prefix}.input"), linear, self._clip(f"{prefix}.output")])

    def _clip(self, prefix: str) -> Clip:
        least, most = (self.weights.host_number(f"{prefix}_{end}") for end in ("min", "max"))
        if not least <= most:
            raise CheckpointError(f"{prefix}_min must be at most {prefix}_max: they are {least} and {most}")
        return Clip(least, most)

    def _norm(self, module: str) -> RmsNorm:
        return RmsNorm.load(self.weights, module, self.width, self.vision.rms_norm_eps)

    def _standardizer(self) -> Linear:
        """`(x - bias) * scale`, as a diagonal matrix: no op adds a vector alone."""
        bias, scale = (self.weights.host_array(f"{VISION}.std_{x}", self.width) for x in ("bias", "scale"))
        name = f"{VISION}.std"
        return Linear(
            self.weights.computed_matrix(name, np.diag(scale)),
            self.weights.computed_vector(name, -bias * scale),
        )


def _unscaled_norm(weights: Weights, part: str, width: int, eps: float) -> RmsNorm:
    return RmsNorm(weights.computed_vector(f"{part}.ones", np.ones(width, np.float32)), eps)


def _load_projector(config: Any, weights: Weights, prefix: str, width: int) -> RowWise:
    outputs = config.text_config.hidden_size
    return Chain(
        [
            _unscaled_norm(weights, prefix, width, config.vision_config.rms_norm_eps),
            Linear.load(weights, prefix, {"embedding_projection": outputs}, width, bias=False),
            _undo_table_scale(config),
        ]
    )
