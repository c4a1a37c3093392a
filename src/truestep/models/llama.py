"""Llama 2 and 3, SmolLM2, and the other checkpoints with their layout."""

from typing import ClassVar

from truestep.backends.protocol import Rope
from truestep.checkpoints.gguf.architecture import ROPE_DIVISORS, Architecture, Settings
from truestep.models.blocks import GatedMlp, Mlp
from truestep.models.dense import Dense
from truestep.models.rope import Parameters, divided_rope


class Llama(Dense):
    neutral: ClassVar = {"rope_interleaved": False, "sliding_window": None}

    def mlp(self, prefix: str, index: int) -> Mlp:
        return GatedMlp(self.weights, prefix, self.width, self.inner, self.activation, self.config.mlp_bias)

    def make_rope(self, parameters: Parameters) -> Rope:
        rope, divisors = super().make_rope(parameters), getattr(self.config, "rope_divisors", None)
        return divided_rope(rope, divisors) if divisors else rope


class LlamaGguf(Architecture):
    """Mistral and Mixtral are converted to this architecture too."""

    name = model_type = "llama"
    towers: ClassVar = {"idefics3": "idefics3"}
    paired_rope = True

    def settings(self) -> Settings:
        settings = super().settings()
        if self.keys.get("expert_count"):
            top_k = self.keys.size("expert_used_count")
            return settings | {
                "model_type": "mixtral",
                "num_local_experts": self.expert_count,
                "num_experts_per_tok": top_k,
            }
        return settings | {
            "architectures": ["LlamaForCausalLM"],
            "rope_divisors": self.take_numbers(ROPE_DIVISORS, self.head_dim // 2),
            "mlp_bias": "blk.0.ffn_up.bias" in self.stored,
        }
