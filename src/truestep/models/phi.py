"""Phi-1 and Phi-2: attention and the MLP side by side, with layer norms and a bias on every matrix."""

from dataclasses import dataclass
from typing import ClassVar

from truestep.backends.protocol import Head, Matrix, Ops, Rows
from truestep.checkpoints.gguf.architecture import LAYER_MODULES, MODULES, Architecture, Settings
from truestep.checkpoints.naming import HEAD
from truestep.models.blocks import LayerNorm, Linear, Mlp, PlainMlp, RowWise
from truestep.models.decoder import Layer
from truestep.models.dense import Dense


@dataclass(frozen=True, kw_only=True)
class ParallelLayer(Layer):
    def finish(self, ops: Ops, x: Rows, attended: Rows) -> Rows:
        return self.mlp(ops, self.mlp_norm(ops, x), add=self.attention.output(ops, attended, add=x))


class Phi(Dense):
    neutral: ClassVar = {"qk_layernorm": False}
    partial_rope = True
    attention_bias = True

    def layer(self, prefix: str, index: int) -> Layer:
        norm = self._layer_norm(f"{prefix}.input_layernorm")
        return ParallelLayer(
            attention_norm=norm,
            attention=self.mixer(prefix, index),
            rope=self.rope,
            mlp_norm=norm,
            mlp=self.mlp(f"{prefix}.mlp", index),
        )

    def output(self, prefix: str, inputs: int) -> Linear:
        return Linear.load(self.weights, prefix, {"dense": self.width}, inputs, bias=True)

    def mlp(self, prefix: str, index: int) -> Mlp:
        widths = (self.width, self.inner, self.width)
        return PlainMlp(self.weights, prefix, ("fc1", "fc2"), widths, self.activation)

    def final_norm(self) -> RowWise:
        return self._layer_norm(f"{self.prefix}.final_layernorm")

    def head(self, weight: Matrix) -> Head:
        return Head(weight, bias=self.weights.vector({f"{HEAD}.bias": self.config.vocab_size}))

    def _layer_norm(self, module: str) -> LayerNorm:
        return LayerNorm.load(self.weights, module, self.width, self.config.layer_norm_eps)


class PhiGguf(Architecture):
    name, model_type = "phi2", "phi"
    modules: ClassVar = MODULES | {"output_norm": "model.final_layernorm"}
    layer_modules: ClassVar = LAYER_MODULES | {
        "attn_output": "self_attn.dense",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    }

    def settings(self) -> Settings:
        return super().settings() | {"layer_norm_eps": self.keys.get("attention.layer_norm_epsilon")}

    def rope(self) -> Settings:
        return super().rope() | self.rope_share()
