"""Phi-3, Phi-3.5-mini and Phi-4: matrices that are fused in the checkpoint, and a rope for long contexts."""

from typing import ClassVar

from truestep.backends.cache import Attention
from truestep.backends.protocol import Rope
from truestep.checkpoints.gguf.architecture import LAYER_MODULES, Architecture, Settings
from truestep.models.blocks import GatedMlp, Linear, Mlp
from truestep.models.dense import Dense, qkv_widths, shared_window
from truestep.models.rope import Parameters, long_rope


class Phi3(Dense):
    partial_rope = True
    attention_bias = False

    def window(self, index: int) -> int | None:
        return shared_window(self.config)

    def qkv(self, prefix: str, spec: Attention) -> Linear:
        outputs = sum(qkv_widths(spec).values())
        return Linear.load(self.weights, prefix, {"qkv_proj": outputs}, self.width, bias=False)

    def mlp(self, prefix: str, index: int) -> Mlp:
        return GatedMlp(self.weights, prefix, self.width, self.inner, self.activation, fused=True)

    def make_rope(self, parameters: Parameters) -> Rope:
        if parameters["rope_type"] != "longrope":
            return super().make_rope(parameters)
        most = self.config.max_position_embeddings
        served = getattr(self.whole_config, "served_length", None) or most
        return long_rope(parameters, self.rope_width(parameters), most, served)


class Phi3Gguf(Architecture):
    name = model_type = "phi3"
    layer_modules: ClassVar = LAYER_MODULES | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}

    def settings(self) -> Settings:
        return super().settings() | {
            "sliding_window": self.keys.size("attention.sliding_window", 0, least=0) or None,
            "original_max_position_embeddings": self.keys.size(
                "rope.scaling.original_context_length", self.context
            ),
            "pad_token_id": None,
        }

    def rope(self) -> Settings:
        rope = super().rope() | self.rope_share()
        pairs = self.keys.size("rope.dimension_count", self.head_dim) // 2
        factors = {
            f"{x}_factor": self.take_numbers(f"rope_factors_{x}.weight", pairs) for x in ("short", "long")
        }
        if not any(factors.values()):
            return rope
        return (
            rope
            | factors
            | {"rope_type": "longrope", "attention_factor": self.keys.get("rope.scaling.attn_factor")}
        )
