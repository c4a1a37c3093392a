"""MiniMax-M2: Mixtral's layout with a sigmoid router, partial rope, and one norm over all heads' queries."""

from dataclasses import replace
from typing import ClassVar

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
