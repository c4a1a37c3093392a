"""LFM2: a short gated convolution in most layers, and attention in the rest."""

from typing import ClassVar

from truestep.backends.cache import Recurrence
from truestep.checkpoints.gguf.architecture import LAYER_MODULES, MODULES, Architecture, Settings
from truestep.checkpoints.gguf.tensors import reshaped
from truestep.checkpoints.naming import Naming
from truestep.checkpoints.tensors import StoredTensor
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


class Lfm2Gguf(Architecture):
    name = model_type = "lfm2"
    modules: ClassVar = MODULES | {"token_embd_norm": "model.norm"}  # despite its name, it is the last
    layer_modules: ClassVar = LAYER_MODULES | {
        f"shortconv.{x}": f"conv.{x}" for x in ("conv", "in_proj", "out_proj")
    }

    def settings(self) -> Settings:
        settings = super().settings()
        convolves = [f"blk.{layer}.shortconv.conv.weight" in self.stored for layer in range(self.layers)]
        return settings | {
            "layer_types": ["conv" if each else "full_attention" for each in convolves],
            "conv_L_cache": self.keys.size("shortconv.l_cache"),
            "norm_eps": settings["rms_norm_eps"],
            "block_auto_adjust_ff_dim": False,
        }

    def restore(self, module: str, tensor: StoredTensor) -> StoredTensor:
        return (
            reshaped(tensor, self.width, 1, self.keys.size("shortconv.l_cache"))
            if module == "shortconv.conv"
            else tensor
        )
