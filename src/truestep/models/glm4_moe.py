"""GLM-4.5 to 4.7: rope on half of each head, and DeepSeek's mixture after the first layers."""

from collections.abc import Mapping
from typing import ClassVar

from truestep.backends.cache import Attention
from truestep.checkpoints.gguf.architecture import LAYER_MODULES, MLP, Architecture, Settings
from truestep.checkpoints.naming import Naming
from truestep.models.blocks import GatedMlp, Linear, Mlp, SelfAttention
from truestep.models.checks import require_sizes
from truestep.models.decoder import Decoder
from truestep.models.dense import Dense
from truestep.models.mixture import ROUTERS, Mixture, SigmoidRouter, load_experts

NAMING = Naming(base="model.", exact=(ROUTERS,))


class SigmoidMixtures(Dense):
    """For the families with DeepSeek V3's mixture and its draft layer."""

    # Options of DeepSeek's own code, which transformers does not read.
    neutral: ClassVar = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}

    def decoder(self) -> Decoder:
        # The draft layer is numbered as one more layer, and GLM's configs do not always mention it.
        draft = f"{self.prefix}.layers.{self.config.num_hidden_layers}"
        if self.weights.holds(f"{draft}.eh_proj.*"):
            self.weights.skip(f"{draft}.*")
        return super().decoder()

    def is_sparse(self, index: int) -> bool:
        return bool(index >= (self.config.first_k_dense_replace or 0))

    def mlp(self, prefix: str, index: int) -> Mlp:
        if not self.is_sparse(index):
            return super().mlp(prefix, index)
        config, weights = self.config, self.weights
        require_sizes(config, "moe_intermediate_size", "n_shared_experts")
        inner, shared = config.moe_intermediate_size, f"{prefix}.shared_experts"
        return Mixture(
            SigmoidRouter.load(weights, prefix, config),
            load_experts(weights, prefix, config.n_routed_experts, self.width, inner, self.activation),
            GatedMlp(weights, shared, self.width, inner * config.n_shared_experts, self.activation),
        )


class Glm4Moe(SigmoidMixtures):
    partial_rope = True

    def attention(self, prefix: str, spec: Attention) -> SelfAttention:
        return SelfAttention(
            spec=spec,
            qkv=self.qkv(prefix, spec),
            output=Linear.load(
                self.weights, prefix, {"o_proj": self.width}, spec.heads * spec.head_dim, False
            ),
            qk_norms=self.qk_norms(prefix, spec) if self.config.use_qk_norm else None,
        )


class Glm4MoeGguf(Architecture):
    name, model_type = "glm4moe", "glm4_moe"
    layer_modules: ClassVar[Mapping[str, str]] = LAYER_MODULES | {
        "post_attention_norm": "post_attention_layernorm",
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
        **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in MLP},
    }
    draft_prefix = "model.layers.{}"
    draft_modules: ClassVar = {
        **{name: f"model.layers.{{}}.{name}" for name in ("eh_proj", "enorm", "hnorm")},
        "shared_head_norm": "model.layers.{}.shared_head.norm",
    }
    end_tokens = frozenset({"<|endoftext|>", "<|user|>", "<|observation|>"})

    def settings(self) -> Settings:
        return (
            super().settings()
            | self.sigmoid_experts()
            | {"use_qk_norm": "blk.0.attn_q_norm.weight" in self.stored}
        )

    def rope(self) -> Settings:
        return super().rope() | self.rope_share()
