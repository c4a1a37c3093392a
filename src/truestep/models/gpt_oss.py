"""gpt-oss: attention with sinks, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from typing import ClassVar

from truestep.backends.cache import Attention
from truestep.backends.protocol import Clamp
from truestep.checkpoints.gguf.architecture import LAYER_MODULES, Architecture, Settings
from truestep.checkpoints.naming import Naming
from truestep.models.blocks import Linear, Mlp, SelfAttention
from truestep.models.checks import require_positive
from truestep.models.dense import Dense, window_by_type
from truestep.models.mixture import Mixture, SoftmaxRouter, expert_counts, load_experts

NAMING = Naming(base="model.", exact=("*.mlp.router",), interleaved_experts=True)


class GptOss(Dense):
    def window(self, index: int) -> int | None:
        return window_by_type(self.config, index)

    def attention(self, prefix: str, spec: Attention) -> SelfAttention:
        sinks = self.weights.vector({f"{prefix}.sinks": spec.heads})
        return replace(super().attention(prefix, spec), sinks=sinks)

    def mlp(self, prefix: str, index: int) -> Mlp:
        weights, (count, top_k) = self.weights, expert_counts(self.config)
        gate = Linear.load(weights, prefix, {"router": count}, self.width, bias=True)
        experts = load_experts(weights, prefix, count, self.width, self.inner, "silu", bias=True)
        clamp = Clamp(limit=self._positive("swiglu_limit", 7.0), slope=self._positive("swiglu_alpha", 1.702))
        return Mixture(SoftmaxRouter(gate, top_k), replace(experts, clamp=clamp))

    def _positive(self, name: str, default: float) -> float:
        """A field that the configs of older transformers have no default for."""
        if not hasattr(self.config, name):
            return default
        require_positive(self.config, name)
        return float(getattr(self.config, name))


class GptOssGguf(Architecture):
    name, model_type = "gpt-oss", "gpt_oss"
    layer_modules: ClassVar = LAYER_MODULES | {
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
    }
    end_tokens = frozenset({"<|return|>", "<|call|>", "<|endoftext|>"})  # <|end|> only closes a message

    def settings(self) -> Settings:
        experts = {
            "num_local_experts": self.expert_count,
            "num_experts_per_tok": self.keys.size("expert_used_count"),
        }
        return super().settings() | self.windows(period=2) | experts

    def rope(self) -> Settings:
        rope = super().rope()
        return {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope  # older files do not say
