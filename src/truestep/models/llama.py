"""Llama 2 and 3, SmolLM2, and the other checkpoints with their layout."""

import math
from typing import Any

from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models.blocks import GatedMlp, RmsNorm, SelfAttention, find_activation
from truestep.models.decoder import Decoder, Layer
from truestep.models.rope import make_rope
from truestep.ops.protocol import Attention

SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"),
)
# Fields of Llama variants that change the maths, and the values at which they do not.
NEUTRAL = {"rope_interleaved": False, "sliding_window": None, "is_causal": True}


def load(config: Any, weights: Weights) -> Decoder:
    _check(config)
    rope = make_rope(config.rope_parameters, config.head_dim, config.max_position_embeddings)
    layers = [_load_layer(config, weights, index) for index in range(config.num_hidden_layers)]
    table, head = weights.table_and_head(
        "model.embed_tokens", "lm_head", config.vocab_size, config.hidden_size, config.tie_word_embeddings
    )
    return Decoder(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=config.max_position_embeddings,
        table=table,
        rope=rope,
        layers=layers,
        norm=RmsNorm.load(weights, "model.norm", config.hidden_size, config.rms_norm_eps),
        head=head,
    )


def _load_layer(config: Any, weights: Weights, index: int) -> Layer:
    prefix, width, eps = f"model.layers.{index}", config.hidden_size, config.rms_norm_eps
    activation = find_activation(config.hidden_act)
    spec = Attention(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        scale=1 / math.sqrt(config.head_dim),
        layer=index,
    )
    return Layer(
        attention_norm=RmsNorm.load(weights, f"{prefix}.input_layernorm", width, eps),
        attention=SelfAttention(weights, f"{prefix}.self_attn", width, spec, config.attention_bias),
        mlp_norm=RmsNorm.load(weights, f"{prefix}.post_attention_layernorm", width, eps),
        mlp=GatedMlp(weights, f"{prefix}.mlp", width, config.intermediate_size, activation, config.mlp_bias),
    )


def _check(config: Any) -> None:
    for name in SIZES:
        if getattr(config, name) < 1:
            raise CheckpointError(f"{name} must be at least 1, not {getattr(config, name)}")
    if config.num_attention_heads % config.num_key_value_heads:
        raise CheckpointError("num_attention_heads must be a multiple of num_key_value_heads")
    for name, neutral in NEUTRAL.items():
        if (value := getattr(config, name, None)) not in (None, neutral):
            raise CheckpointError(f"{name}={value!r} is not supported for Llama")
    if (share := config.rope_parameters.get("partial_rotary_factor")) not in (None, 1):
        raise CheckpointError(f"partial_rotary_factor={share!r} is not supported for Llama")
