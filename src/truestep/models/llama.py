"""Llama 2 and 3, SmolLM2, and the other checkpoints with their layout."""

from typing import Any

from truestep.checkpoints.checkpoint import is_tied
from truestep.checkpoints.weights import Weights
from truestep.models.checks import require_neutral, require_sizes
from truestep.models.decoder import Decoder
from truestep.models.dense import Dense, check_dense
from truestep.models.rope import divided_rope, make_rope

# Fields of Llama variants that change the maths, and the values at which they do not.
NEUTRAL = {"rope_interleaved": False, "sliding_window": None, "is_causal": True}


def load_decoder(config: Any, weights: Weights, prefix: str = "model") -> Decoder:
    text = config.get_text_config()
    check_dense(text)
    require_sizes(text, "head_dim")
    require_neutral(text, NEUTRAL)
    rope = make_rope(text.rope_parameters, text.head_dim, text.max_position_embeddings)
    if divisors := getattr(text, "rope_divisors", None):
        rope = divided_rope(rope, divisors)
    return Dense(
        config=text,
        prefix=prefix,
        tied=is_tied(config),
        head_dim=text.head_dim,
        rope=rope,
        qkv_bias=text.attention_bias,
        output_bias=text.attention_bias,
        mlp_bias=text.mlp_bias,
    ).load(weights)
