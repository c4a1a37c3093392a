"""Granite: constant factors on embeddings, attention scores, residual branches and logits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from truestep.backends.cache import Attention, Recurrence
from truestep.backends.protocol import Rope
from truestep.checkpoints.gguf.architecture import LAYER_MODULES, MLP, Architecture, Settings
from truestep.checkpoints.gguf.file import GgufFile
from truestep.checkpoints.gguf.tensors import join_rows
from truestep.checkpoints.naming import Naming
from truestep.checkpoints.tensors import StoredTensor
from truestep.models.blocks import Chain, GatedMlp, Linear, Mlp, Scale
from truestep.models.checks import require_multiple, require_neutral, require_positive, require_sizes
from truestep.models.decoder import Decoder, Layer, Mixer, SandwichLayer
from truestep.models.dense import layer_type
from truestep.models.llama import Llama
from truestep.models.mixture import Mixture, SoftmaxRouter, expert_counts, load_experts
from truestep.models.recurrent import SENSITIVE, Mamba, MambaGguf, mamba_modules, require_attention

FACTORS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
MAMBA_SIZES = ("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv")
ROPE_SWITCH = "rope.scaling.finetuned"  # in Granite's GGUF files, whether there is any rope
HYBRID_NAMING = Naming(
    base="model.",
    replaced={
        ".block_sparse_moe.input_linear.weight": ".block_sparse_moe.experts.gate_up_proj",
        ".block_sparse_moe.output_linear.weight": ".block_sparse_moe.experts.down_proj",
        ".router.layer.": ".router.",
        ".shared_mlp.input_linear.": ".shared_mlp.gate_up_proj.",
        ".shared_mlp.output_linear.": ".shared_mlp.down_proj.",
    },
    exact=(*SENSITIVE, "*.router"),
)


class Granite(Llama):
    def check(self) -> None:
        super().check()
        require_positive(self.config, *FACTORS)

    def decoder(self) -> Decoder:
        decoder = replace(super().decoder(), table_scale=self.config.embedding_multiplier)
        if decoder.head is None:
            return decoder
        # The head has no bias, so dividing its input divides the logits.
        return replace(decoder, norm=Chain([decoder.norm, Scale(1 / self.config.logits_scaling)]))

    def layer(self, prefix: str, index: int) -> Layer:
        damping = Scale(self.config.residual_multiplier)
        return SandwichLayer(**vars(super().layer(prefix, index)), after_attention=damping, after_mlp=damping)

    def attention_spec(self, index: int) -> Attention:
        return replace(super().attention_spec(index), scale=float(self.config.attention_multiplier))


class GraniteHybrid(Granite):
    """Granite 4. Most layers may be Mamba-2, and there may be experts beside each MLP."""

    neutral: ClassVar = {"mamba_conv_bias": True, "mamba_proj_bias": False}

    def check(self) -> None:
        super().check()
        require_neutral(self.config, {"hidden_act": "silu"})  # which Mamba's convolution uses too
        require_attention(self.config)

    def layer_rope(self, index: int) -> Rope | None:
        return self.rope if self.config.position_embedding_type == "rope" else None

    def mixer(self, prefix: str, index: int) -> Mixer:
        config = self.config
        if layer_type(config, index, "linear_attention") == "full_attention":
            return super().mixer(prefix, index)
        require_sizes(config, *MAMBA_SIZES)
        require_multiple(config, "mamba_n_heads", "mamba_n_groups")
        spec = Recurrence(
            key_heads=config.mamba_n_groups,
            value_heads=config.mamba_n_heads,
            key_dim=config.mamba_d_state,
            value_dim=config.mamba_d_head,
            taps=config.mamba_d_conv,
            layer=index,
        )
        return Mamba(self.weights, f"{prefix}.mamba", spec, self.width, config, self.eps)

    def mlp(self, prefix: str, index: int) -> Mlp:
        config, weights, width, layer = self.config, self.weights, self.width, prefix.removesuffix(".mlp")
        require_sizes(config, "shared_intermediate_size")
        shared = GatedMlp(
            weights, f"{layer}.shared_mlp", width, config.shared_intermediate_size, "silu", fused=True
        )
        if not config.num_local_experts:
            return shared
        (count, top_k), sparse = expert_counts(config, "num_local_experts"), f"{layer}.block_sparse_moe"
        router = SoftmaxRouter(Linear.load(weights, sparse, {"router": count}, width, bias=False), top_k)
        return Mixture(router, load_experts(weights, sparse, count, width, self.inner, "silu"), shared)


class GraniteGguf(Architecture):
    name = model_type = "granite"
    paired_rope = True

    def settings(self) -> Settings:
        keys = ("embedding_scale", "attention.scale", "residual_scale", "logit_scale")
        return super().settings() | {
            name: self.keys.number(key, 1) for name, key in zip(FACTORS, keys, strict=True)
        }

    def refuse_unread_keys(self) -> None:
        if ROPE_SWITCH in self.keys.unread:  # only a hybrid may do without rope
            self.keys.require(ROPE_SWITCH, True)
        super().refuse_unread_keys()


class GraniteHybridGguf(GraniteGguf, MambaGguf):
    name, model_type = "granitehybrid", "granitemoehybrid"
    layer_modules: ClassVar = (
        LAYER_MODULES
        | mamba_modules("mamba")
        | {
            "ffn_gate_inp": "block_sparse_moe.router",
            **{f"ffn_{part}_exps": f"block_sparse_moe.experts.*.{part}_proj" for part in MLP},
            **{
                f"ffn_{part}{shared}": f"shared_mlp.{part}_proj"
                for part in ("gate_up", "down")
                for shared in ("", "_shexp")
            },
        }
    )

    def __init__(self, file: GgufFile, tensors: Mapping[str, StoredTensor]) -> None:
        super().__init__(file, tensors)
        for gate in [
            name for name in tensors if name.endswith((".ffn_gate.weight", ".ffn_gate_shexp.weight"))
        ]:
            if (up := gate.replace("_gate", "_up")) in tensors:
                self.stored[gate.replace("_gate", "_gate_up")] = join_rows(
                    [self.stored.pop(gate), self.stored.pop(up)]
                )

    def settings(self) -> Settings:
        keys, spec, layers = self.keys, self.recurrence, range(self.layers)
        return super().settings() | {
            "layer_types": ["linear_attention" if self.is_recurrent(x) else "full_attention" for x in layers],
            "position_embedding_type": "rope" if keys.get(ROPE_SWITCH, True) else "nope",
            "mamba_n_groups": spec.key_heads,
            "mamba_n_heads": spec.value_heads,
            "mamba_d_conv": spec.taps,
            "mamba_d_state": spec.key_dim,
            "mamba_d_head": spec.value_dim,
            "mamba_expand": spec.value_heads * spec.value_dim // self.width,
            "num_local_experts": keys.size("expert_count", 0, least=0),
            "num_experts_per_tok": keys.size("expert_used_count", 0, least=0),
            "shared_intermediate_size": keys.size("expert_shared_feed_forward_length", self.inner()),
        }
