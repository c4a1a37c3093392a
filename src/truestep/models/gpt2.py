"""GPT-2: learned positions, layer norms, and matrices that are stored transposed."""

import math
from typing import Any, ClassVar

from truestep.backends.cache import Attention
from truestep.backends.protocol import Head
from truestep.checkpoints.checkpoint import is_tied
from truestep.checkpoints.gguf.architecture import Architecture, Settings
from truestep.checkpoints.naming import HEAD, Naming
from truestep.checkpoints.tensors import QuantizedTensor, StoredTensor, transposed
from truestep.checkpoints.weights import Weights
from truestep.models.blocks import LayerNorm, Linear, PlainMlp, SelfAttention, find_activation
from truestep.models.checks import require_multiple, require_neutral, require_sizes
from truestep.models.decoder import Decoder, Layer

NAMING = Naming(
    base="transformer.",
    table="wte",
    ignored=("h.*.attn.bias", "h.*.attn.masked_bias"),  # old checkpoints saved the causal mask
    exact=("wpe",),
    transposed=("h.*.c_*.weight",),
)


def load_decoder(config: Any, weights: Weights) -> Decoder:
    require_sizes(config, "vocab_size", "n_positions", "n_embd", "n_layer", "n_head")
    require_multiple(config, "n_embd", "n_head")
    require_neutral(config, {"add_cross_attention": False, "is_causal": True})
    width = config.n_embd
    table, head = weights.table_and_head("transformer.wte", HEAD, config.vocab_size, width, is_tied(config))
    return Decoder(
        vocab_size=config.vocab_size,
        hidden_size=width,
        max_positions=config.n_positions,
        table=table,
        position_table=weights.table("transformer.wpe", config.n_positions, width),
        layers=[_load_layer(config, weights, index) for index in range(config.n_layer)],
        norm=LayerNorm.load(weights, "transformer.ln_f", width, config.layer_norm_epsilon),
        head=None if head is None else Head(head),
    )


def _load_layer(config: Any, weights: Weights, index: int) -> Layer:
    prefix, width, eps = f"transformer.h.{index}", config.n_embd, config.layer_norm_epsilon
    widths = (width, config.n_inner or 4 * width, width)
    activation = find_activation(config.activation_function, "activation_function")
    return Layer(
        attention_norm=LayerNorm.load(weights, f"{prefix}.ln_1", width, eps),
        attention=SelfAttention(
            spec=_attention_spec(config, index),
            qkv=Linear.load(weights, f"{prefix}.attn", {"c_attn": 3 * width}, width, bias=True),
            output=Linear.load(weights, f"{prefix}.attn", {"c_proj": width}, width, bias=True),
        ),
        rope=None,
        mlp_norm=LayerNorm.load(weights, f"{prefix}.ln_2", width, eps),
        mlp=PlainMlp(weights, f"{prefix}.mlp", ("c_fc", "c_proj"), widths, activation),
    )


def _attention_spec(config: Any, index: int) -> Attention:
    heads, head_dim = config.n_head, config.n_embd // config.n_head
    scale = 1 / math.sqrt(head_dim) if config.scale_attn_weights else 1.0
    if config.scale_attn_by_inverse_layer_idx:
        scale /= index + 1
    return Attention(heads=heads, kv_heads=heads, head_dim=head_dim, scale=scale, layer=index)


class Gpt2Gguf(Architecture):
    name = model_type = "gpt2"
    modules: ClassVar = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "output": HEAD}
    layer_modules: ClassVar = {
        "attn_norm": "ln_1",
        "attn_qkv": "attn.c_attn",
        "attn_output": "attn.c_proj",
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    }
    layer_prefix = "h"

    def settings(self) -> Settings:
        return {
            "model_type": self.model_type,
            "vocab_size": self.stored["token_embd.weight"].shape[0],
            "n_embd": self.width,
            "n_inner": self.inner(),
            "n_head": self.heads,
            "n_layer": self.layers,
            "n_positions": self.context,
            "bos_token_id": None,
            "layer_norm_epsilon": self.keys.get("attention.layer_norm_epsilon"),
            "tie_word_embeddings": "output.weight" not in self.stored,
        }

    def restore(self, module: str, tensor: StoredTensor) -> StoredTensor:
        """`NAMING` turns a layer's matrices round, unless they are quantised."""
        turned = (
            module in self.layer_modules
            and len(tensor.shape) == 2
            and not isinstance(tensor, QuantizedTensor)
        )
        return transposed(tensor) if turned else tensor
