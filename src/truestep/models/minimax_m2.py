"""MiniMax-M2: Mixtral's layout with a sigmoid router, partial rope, and one norm over all heads' queries."""

from dataclasses import replace
from typing import ClassVar

from truestep.checkpoints.gguf.architecture import LAYER_MODULES, SIGMOID, Architecture, Settings
from truestep.models import mixtral
from truestep.models.blocks import Linear, Mlp
from truestep.models.dense import Dense
from truestep.models.mixture import Mixture, SigmoidRouter, expert_counts, load_experts

NAMING = replace(mixtral.NAMING, ignored=("mtp.*",))


class MiniMaxM2(Dense):
    # But for the first, options of the checkpoint's own code, which transformers does not read.
    neutral: ClassVar = {
        "attention_bias": False,
        "scoring_func": "sigmoid",
        "qk_norm_type": "per_layer",
        "sliding_window": None,
    }
    qk_norm = True
    qk_norm_spans_heads = True
    partial_rope = True

    def mlp(self, prefix: str, index: int) -> Mlp:
        weights, (count, top_k) = self.weights, expert_counts(self.config)
        router = SigmoidRouter(
            gate=Linear.load(weights, prefix, {"gate": count}, self.width, bias=False),
            bias=weights.vector({f"{prefix}.e_score_correction_bias": count}),
            top_k=top_k,
        )
        return Mixture(router, load_experts(weights, prefix, count, self.width, self.inner, self.activation))


class MiniMaxM2Gguf(Architecture):
    name, model_type = "minimax-m2", "minimax_m2"
    layer_modules: ClassVar = LAYER_MODULES | {"exp_probs_b.bias": "mlp.e_score_correction_bias"}

    def settings(self) -> Settings:
        self.keys.require("expert_gating_func", SIGMOID)
        top_k = self.keys.size("expert_used_count")
        return super().settings() | {"num_local_experts": self.expert_count, "num_experts_per_tok": top_k}

    def rope(self) -> Settings:
        return super().rope() | self.rope_share()
