"""nomic-embed-text: BERT with rope in place of learned positions, gated MLPs and no biases on matrices."""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from truestep.backends.protocol import Rope
from truestep.checkpoints.gguf.architecture import LAYER_MODULES, Settings
from truestep.checkpoints.weights import Weights
from truestep.declarations import check_checkpoint
from truestep.models.bert import Bert, BertGguf, PostNormLayer, naming_of
from truestep.models.blocks import GatedMlp, Linear, SelfAttention, bidirectional, find_activation, unchanged
from truestep.models.checks import require_neutral
from truestep.models.decoder import Layer
from truestep.models.rope import make_rope
from truestep.scores import Floats

NAMING = replace(
    naming_of("nomic_bert"),
    replaced={
        "encoder.layers.": "layers.",
        "emb_ln.": "embeddings.LayerNorm.",
        ".attn.out_proj.": ".self_attn.o_proj.",
        ".fc11.": ".up_proj.",
        ".fc12.": ".gate_proj.",
        ".fc2.": ".down_proj.",
        ".norm1.": ".post_attention_layernorm.",
        ".norm2.": ".post_mlp_layernorm.",
    },
)
# Options of the checkpoint's own code, which transformers does not read.
NEUTRAL = {
    "activation_function": "swiglu",
    "causal": False,
    "prenorm": False,
    "parallel_block": False,
    "use_rms_norm": False,
    "rotary_emb_fraction": 1,
    "rotary_emb_interleaved": False,
    "moe_every_n_layers": 0,
}


class NomicBert(Bert):
    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(config, weights)
        head_dim, theta = self.width // config.num_attention_heads, config.rope_parameters.get("rope_theta")
        require_neutral(config, NEUTRAL | {"head_dim": head_dim, "rotary_emb_base": theta})

    def learned_positions(self, tables: str) -> Floats:
        """It has none, but its token type is added from a table with a row for each position."""
        check_checkpoint.integer("max_position_embeddings", self.config.max_position_embeddings, 1, 1 << 17)
        return np.zeros((self.config.max_position_embeddings, self.width), np.float32)

    def layer(self, index: int) -> Layer:
        config, weights, width, prefix = self.config, self.weights, self.width, f"{self.base}layers.{index}"
        if weights.holds(f"{prefix}.attn.Wqkv.*"):  # as published; transformers may save it in three
            qkv = Linear.load(weights, f"{prefix}.attn", {"Wqkv": 3 * width}, width, bias=False)
        else:
            parts = dict.fromkeys(("q_proj", "k_proj", "v_proj"), width)
            qkv = Linear.load(weights, f"{prefix}.self_attn", parts, width, bias=False)
        output = Linear.load(weights, f"{prefix}.self_attn", {"o_proj": width}, width, bias=False)
        activation = find_activation(config.hidden_act)
        return PostNormLayer(
            attention_norm=unchanged,
            attention=SelfAttention(
                spec=bidirectional(width, config.num_attention_heads), qkv=qkv, output=output
            ),
            rope=self.rope,
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            mlp=GatedMlp(weights, f"{prefix}.mlp", width, config.intermediate_size, activation),
            output_norm=self.norm(f"{prefix}.post_mlp_layernorm"),
        )

    @cached_property
    def rope(self) -> Rope:
        config = self.config
        return make_rope(config.rope_parameters, config.head_dim, config.max_position_embeddings)


class NomicBertGguf(BertGguf):
    name, model_type = "nomic-bert", "nomic_bert"
    layer_modules: ClassVar = LAYER_MODULES | {
        "attn_output_norm": "post_attention_layernorm",
        "layer_output_norm": "post_mlp_layernorm",
    }
    layer_prefix = "layers"
    rope_theta = 1000.0

    def settings(self) -> Settings:
        return super().settings() | {"rope_parameters": self.rope()}
