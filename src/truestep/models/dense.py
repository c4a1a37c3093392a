"""Loading a decoder of attention and gated MLPs. Families differ only in the fields of `Dense`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models.blocks import GatedMlp, Linear, RmsNorm, SelfAttention, find_activation
from truestep.models.checks import require_multiple, require_sizes
from truestep.models.decoder import Decoder, Layer
from truestep.ops.protocol import Attention, Head, Rope

SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
)


@dataclass(frozen=True, kw_only=True)
class Dense:
    config: Any  # for the fields that every family names alike
    prefix: str
    tied: bool
    head_dim: int
    rope: Rope
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    windows: Mapping[int, int] = field(default_factory=dict)  # by layer
    deepstack: int = 0

    def load(self, weights: Weights) -> Decoder:
        config, width = self.config, self.config.hidden_size
        layers = [self._load_layer(weights, index) for index in range(config.num_hidden_layers)]
        table, head = weights.table_and_head(
            f"{self.prefix}.embed_tokens", "lm_head", config.vocab_size, width, self.tied
        )
        return Decoder(
            vocab_size=config.vocab_size,
            hidden_size=width,
            max_positions=config.max_position_embeddings,
            table=table,
            rope=self.rope,
            layers=layers,
            norm=RmsNorm.load(weights, f"{self.prefix}.norm", width, config.rms_norm_eps),
            head=None if head is None else Head(head),
            deepstack=self.deepstack,
        )

    def _load_layer(self, weights: Weights, index: int) -> Layer:
        config, prefix = self.config, f"{self.prefix}.layers.{index}"
        width, eps, activation = config.hidden_size, config.rms_norm_eps, find_activation(config.hidden_act)
        return Layer(
            attention_norm=RmsNorm.load(weights, f"{prefix}.input_layernorm", width, eps),
            attention=self._load_attention(weights, f"{prefix}.self_attn", index),
            mlp_norm=RmsNorm.load(weights, f"{prefix}.post_attention_layernorm", width, eps),
            mlp=GatedMlp(
                weights, f"{prefix}.mlp", width, config.intermediate_size, activation, self.mlp_bias
            ),
        )

    def _load_attention(self, weights: Weights, prefix: str, index: int) -> SelfAttention:
        config, width = self.config, self.config.hidden_size
        spec = Attention(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=self.head_dim,
            scale=1 / math.sqrt(self.head_dim),
            layer=index,
            window=self.windows.get(index),
        )
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        widths = {"q_proj": queries, "k_proj": keys, "v_proj": keys}

        def load_norm(name: str) -> RmsNorm:
            return RmsNorm.load(weights, f"{prefix}.{name}", spec.head_dim, config.rms_norm_eps)

        return SelfAttention(
            spec=spec,
            qkv=Linear.load(weights, prefix, widths, width, self.qkv_bias),
            output=Linear.load(weights, prefix, {"o_proj": width}, queries, self.output_bias),
            qk_norms=(load_norm("q_norm"), load_norm("k_norm")) if self.qk_norm else None,
        )


def check_dense(config: Any) -> None:
    require_sizes(config, *SIZES)
    require_multiple(config, "num_attention_heads", "num_key_value_heads")
    if (share := config.rope_parameters.get("partial_rotary_factor")) not in (None, 1):
        raise CheckpointError(f"partial_rotary_factor={share!r} is not supported for {config.model_type}")
