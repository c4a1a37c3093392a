"""LFM2: a short gated convolution in most layers, and attention in the rest."""

from typing import ClassVar

from truestep.backends.cache import Recurrence
from truestep.checkpoints.naming import Naming
from truestep.models.checks import require_positive, require_sizes
from truestep.models.decoder import Mixer
from truestep.models.dense import Dense, layer_type
from truestep.models.recurrent import GatedConvolution, require_attention

NAMING = Naming(
    base="model.",
    replaced={
        "embedding_norm.": "norm.",
        ".operator_norm.": ".input_layernorm.",
        ".ffn_norm.": ".post_attention_layernorm.",
        ".q_layernorm.": ".q_norm.",
        ".k_layernorm.": ".k_norm.",
        ".self_attn.out_proj.": ".self_attn.o_proj.",
        ".feed_forward.w1.": ".mlp.gate_proj.",
        ".feed_forward.w2.": ".mlp.down_proj.",
        ".feed_forward.w3.": ".mlp.up_proj.",
    },
    exact=("*.conv.conv",),
)


class Lfm2(Dense):
    neutral: ClassVar = {"conv_bias": False, "attention_bias": False, "block_use_swiglu": True}
    qk_norm = True
    activation = "silu"

    def check(self) -> None:
        super().check()
        require_sizes(self.config, "conv_L_cache")
        require_attention(self.config)

    def mixer(self, prefix: str, index: int) -> Mixer:
        if layer_type(self.config, index, "conv") == "full_attention":
            return super().mixer(prefix, index)
        spec = Recurrence.of_convolution(self.width, self.config.conv_L_cache, index)
        return GatedConvolution(self.weights, f"{prefix}.conv", spec)

    @property
    def eps(self) -> float:
        return float(self.config.norm_eps)

    @property
    def inner(self) -> int:
        """The config may give the width that an MLP without a gate would have."""
        config, inner = self.config, super().inner
        if not config.block_auto_adjust_ff_dim:
            return inner
        require_positive(config, "block_ffn_dim_multiplier")
        require_sizes(config, "block_multiple_of")
        multiple: int = config.block_multiple_of
        return -(-int(config.block_ffn_dim_multiplier * (2 * inner // 3)) // multiple) * multiple
