"""Phi-3, Phi-3.5-mini and Phi-4: matrices that are fused in the checkpoint, and a rope for long contexts."""

from truestep.backends.cache import Attention
from truestep.backends.protocol import Rope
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
