"""A checkpoint's own draft layer, which was trained for multi-token prediction.

From the decoder's last hidden state at a position and the embedding of the next token, it predicts the token
after that. It borrows the decoder's embedding table and head. The tensors' names and the formula follow the
sources of vLLM and SGLang.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

from truestep.backends.cache import CacheGroup, group_layers
from truestep.backends.protocol import Ops, Rows
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.checkpoints.naming import Naming, Selection
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models import FAMILIES
from truestep.models.blocks import Linear, RowWise
from truestep.models.checks import require_neutral
from truestep.models.decoder import Decoder, Layer, Mixer
from truestep.models.deepseek_v3 import DeepSeekV3, Glm4MoeLite
from truestep.models.dense import Dense
from truestep.models.family import TextModel
from truestep.models.glm4_moe import Glm4Moe
from truestep.models.qwen3_5 import DRAFT_LAYERS, Qwen35, Qwen35Vl
from truestep.models.qwen3_5_moe import Qwen35Moe, Qwen35MoeVl
from truestep.models.qwen3_next import Qwen3Next

BUILDERS: dict[str, type[Dense]] = {
    "qwen3_next": Qwen3Next,
    "qwen3_5": Qwen35Vl,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe": Qwen35MoeVl,
    "qwen3_5_moe_text": Qwen35Moe,
    "deepseek_v3": DeepSeekV3,
    "glm4_moe": Glm4Moe,
    "glm4_moe_lite": Glm4MoeLite,
}
QWEN = "model.mtp"


@dataclass(frozen=True, kw_only=True)
class DraftLayer:
    width: int
    embedding_norm: RowWise
    hidden_norm: RowWise
    join: Linear
    layer: Layer
    norm: RowWise

    def forward(self, ops: Ops) -> Rows:
        """From the next token's embedding and the hidden state, side by side, to another hidden state."""
        assert self.layer.rope
        with ops.scope("the draft layer"):
            embedding, hidden = ops.split(ops.inputs(2 * self.width), [self.width] * 2)
            x = self.join(ops, ops.concat(self.embedding_norm(ops, embedding), self.hidden_norm(ops, hidden)))
            return self.norm(ops, self.layer(ops, x, ops.rope_angles(self.layer.rope), last=True))


@dataclass(frozen=True, kw_only=True)
class DraftingDecoder(Decoder):
    """It computes what the decoder does. Its cache has one more layer, which only the draft layer uses."""

    draft_layer: DraftLayer

    @classmethod
    def of(cls, decoder: TextModel, draft_layer: DraftLayer) -> Self:
        assert type(decoder) is Decoder
        return cls(**vars(decoder), draft_layer=draft_layer)

    @property
    def cache_groups(self) -> list[CacheGroup]:
        specs = (layer.attention.spec for layer in (*self.layers, self.draft_layer.layer))
        return group_layers(specs, self.max_positions)


def has_draft_layer(checkpoint: Checkpoint) -> bool:
    config = checkpoint.config
    if config.model_type not in BUILDERS:
        return False
    join = f"{QWEN}.fc" if _is_qwen(config) else f"{_after_last_layer(config)}.eh_proj"
    return f"{join}.weight" in checkpoint.tensors_to_load(_naming(config))


def draft_layer_bytes(checkpoint: Checkpoint) -> int:
    """What its weights take beyond `bytes_to_load`, which counts a layer after the last already."""
    config = checkpoint.config
    counted = checkpoint.tensors_to_load(FAMILIES[config.model_type].naming)
    tensors = checkpoint.tensors_to_load(_naming(config))
    return sum(tensor.loaded_bytes for name, tensor in tensors.items() if name not in counted)


def load_draft_layer(config: Any, weights: Weights) -> DraftLayer:
    """Only the first, if there are several. `weights` must not be those that the decoder was loaded from."""
    weights.select(Selection(_naming(config)))
    try:
        builder = BUILDERS[config.model_type](config, weights)
        return _load_qwen(builder) if _is_qwen(config) else _load_deepseek(builder)
    except CheckpointError as error:
        raise CheckpointError(f"cannot load the draft layer: {error}") from error


def _load_qwen(builder: Dense) -> DraftLayer:
    require_neutral(builder.config, {"mtp_use_dedicated_embeddings": False})
    prefix, spec = f"{QWEN}.layers.0", builder.attention_spec(builder.config.num_hidden_layers)
    return DraftLayer(
        width=builder.width,
        embedding_norm=builder.norm(f"{QWEN}.pre_fc_norm_embedding"),
        hidden_norm=builder.norm(f"{QWEN}.pre_fc_norm_hidden"),
        join=Linear.load(builder.weights, QWEN, {"fc": builder.width}, 2 * builder.width, bias=False),
        layer=_layer(builder, prefix, builder.attention(f"{prefix}.self_attn", spec), mlp_like=0),
        norm=builder.norm(f"{QWEN}.norm"),
    )


def _load_deepseek(builder: Dense) -> DraftLayer:
    """Its `embed_tokens` and `shared_head.head` are copies of the decoder's, and stay unloaded."""
    prefix, count = _after_last_layer(builder.config), builder.config.num_hidden_layers
    return DraftLayer(
        width=builder.width,
        embedding_norm=builder.norm(f"{prefix}.enorm"),
        hidden_norm=builder.norm(f"{prefix}.hnorm"),
        join=Linear.load(builder.weights, prefix, {"eh_proj": builder.width}, 2 * builder.width, bias=False),
        layer=_layer(builder, prefix, builder.mixer(prefix, count), mlp_like=count - 1),
        norm=builder.norm(f"{prefix}.shared_head.norm"),
    )


def _layer(builder: Dense, prefix: str, attention: Mixer, mlp_like: int) -> Layer:
    """`mlp_like` is the decoder's layer with the same kind of MLP: dense, or a mixture."""
    return Layer(
        attention_norm=builder.norm(f"{prefix}.input_layernorm"),
        attention=attention,
        rope=builder.rope,
        mlp_norm=builder.norm(f"{prefix}.post_attention_layernorm"),
        mlp=builder.mlp(f"{prefix}.mlp", mlp_like),
    )


def _is_qwen(config: Any) -> bool:
    return issubclass(BUILDERS[config.model_type], Qwen35)


def _after_last_layer(config: Any) -> str:
    return f"model.layers.{config.num_hidden_layers}"


def _naming(config: Any) -> Naming:
    naming = FAMILIES[config.model_type].naming
    return replace(naming, ignored=tuple(pattern for pattern in naming.ignored if pattern != DRAFT_LAYERS))
