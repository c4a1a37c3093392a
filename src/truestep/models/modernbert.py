"""ModernBERT: an encoder with norms before each branch, rope, gated MLPs, and a window in most layers."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from truestep.backends.protocol import Rope
from truestep.checkpoints.gguf.architecture import Architecture, Settings
from truestep.checkpoints.naming import Naming
from truestep.checkpoints.weights import Weights
from truestep.models.bert import SIZES
from truestep.models.blocks import (
    GatedMlp,
    LayerNorm,
    Linear,
    SelfAttention,
    bidirectional,
    find_activation,
    unchanged,
)
from truestep.models.checks import require_multiple, require_sizes
from truestep.models.decoder import Decoder, Layer
from truestep.models.dense import layer_type
from truestep.models.rope import make_rope

NAMING = Naming(
    base="model.",
    table="tok_embeddings",
    replaced={".mlp.Wi.": ".mlp.gate_up_proj.", ".mlp.Wo.": ".mlp.down_proj."},
    ignored=("head.*", "decoder.*"),  # the head of pretraining
)


def load(config: Any, weights: Weights) -> Decoder:
    require_sizes(config, *SIZES, "local_attention")
    require_multiple(config, "hidden_size", "num_attention_heads")
    head_dim, count = config.hidden_size // config.num_attention_heads, config.num_hidden_layers
    kinds = [layer_type(config, index, "sliding_attention") for index in range(count)]
    ropes = {
        kind: make_rope(config.rope_parameters[kind], head_dim, config.max_position_embeddings)
        for kind in set(kinds)
    }
    return Decoder(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=config.max_position_embeddings,
        table=weights.table("model.embeddings.tok_embeddings", config.vocab_size, config.hidden_size),
        embedding_norm=_norm(config, weights, "model.embeddings.norm"),
        layers=[_layer(config, weights, index, ropes[kind]) for index, kind in enumerate(kinds)],
        norm=_norm(config, weights, "model.final_norm"),
        head=None,
    )


def _layer(config: Any, weights: Weights, index: int, rope: Rope) -> Layer:
    width, prefix = config.hidden_size, f"model.layers.{index}"
    spec = bidirectional(width, config.num_attention_heads)
    if config.layer_types[index] == "sliding_attention":
        spec = replace(spec, window=config.local_attention // 2 + 1)
    activation = find_activation(config.hidden_activation, "hidden_activation")
    return Layer(
        attention_norm=_norm(config, weights, f"{prefix}.attn_norm") if index else unchanged,
        attention=SelfAttention(
            spec=spec,
            qkv=Linear.load(weights, f"{prefix}.attn", {"Wqkv": 3 * width}, width, config.attention_bias),
            output=Linear.load(weights, f"{prefix}.attn", {"Wo": width}, width, config.attention_bias),
        ),
        rope=rope,
        mlp_norm=_norm(config, weights, f"{prefix}.mlp_norm"),
        mlp=GatedMlp(
            weights, f"{prefix}.mlp", width, config.intermediate_size, activation, config.mlp_bias, fused=True
        ),
    )


def _norm(config: Any, weights: Weights, module: str) -> LayerNorm:
    width = config.hidden_size
    if config.norm_bias:
        return LayerNorm.load(weights, module, width, config.norm_eps)
    no_bias = weights.computed_vector(module, np.zeros(width, np.float32))
    return LayerNorm(weights.vector({f"{module}.weight": width}), no_bias, config.norm_eps)


class ModernBertGguf(Architecture):
    name, model_type = "modern-bert", "modernbert"
    modules: ClassVar = {
        "token_embd": "embeddings.tok_embeddings",
        "token_embd_norm": "embeddings.norm",
        "output_norm": "final_norm",
    }
    layer_modules: ClassVar = {
        "attn_norm": "attn_norm",
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.Wo",
        "ffn_norm": "mlp_norm",
        "ffn_up": "mlp.gate_up_proj",
        "ffn_down": "mlp.down_proj",
    }
    rope_theta = 160000.0

    def settings(self) -> Settings:
        keys, settings = self.keys, super().settings()
        keys.require("attention.causal", False)
        period = keys.size("attention.sliding_window_pattern", 3)
        return settings | {
            "layer_types": [
                "sliding_attention" if x % period else "full_attention" for x in range(self.layers)
            ],
            "local_attention": keys.size("attention.sliding_window"),
            "rope_parameters": self.ropes_by_type(settings["rope_parameters"]),
            "norm_eps": keys.get("attention.layer_norm_epsilon", settings["rms_norm_eps"]),
            "hidden_activation": keys.get("hidden_activation", "gelu"),
            **dict.fromkeys(("eos_token_id", "pad_token_id", "cls_token_id", "sep_token_id")),
        }
