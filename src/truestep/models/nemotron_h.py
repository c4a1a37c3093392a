"""Nemotron-H and Nemotron 3: a row of blocks, each Mamba-2, attention without rope, an MLP or a mixture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from truestep.backends.cache import Recurrence
from truestep.backends.protocol import Ops, Rows
from truestep.checkpoints.gguf.architecture import Settings
from truestep.checkpoints.naming import Naming
from truestep.errors import CheckpointError
from truestep.models.blocks import Linear, Mlp, RowWise, unchanged
from truestep.models.checks import require_multiple, require_sizes
from truestep.models.decoder import Layer, Mixer
from truestep.models.dense import Dense
from truestep.models.mixture import Mixture, SigmoidRouter, load_experts
from truestep.models.recurrent import SENSITIVE, Mamba, MambaGguf, mamba_modules, require_attention

NAMING = Naming(
    base="model.",
    replaced={"backbone.": "model.", "embeddings.": "embed_tokens.", "norm_f.": "norm."},
    ignored=("mtp.*",),
    exact=(*SENSITIVE, "*.mixer.gate"),
)
MIXERS = ("linear_attention", "full_attention")


@dataclass(frozen=True)
class SquaredReluMlp:
    up: Linear
    down: Linear

    def __call__(self, ops: Ops, x: Rows, add: Rows | None = None) -> Rows:
        hidden = self.up(ops, x)
        return self.down(ops, ops.activate(hidden, "relu", times=hidden), add)


@dataclass(frozen=True)
class LatentMixture:
    """Its experts work on narrower rows than its router and its shared expert do."""

    mixture: Mixture
    narrow: Linear
    widen: Linear

    def __call__(self, ops: Ops, x: Rows, add: Rows | None = None) -> Rows:
        mixture = self.mixture
        chosen, shares = mixture.router(ops, x)
        routed = ops.experts(self.narrow(ops, x), chosen, shares, mixture.experts)
        return self.widen(ops, routed, mixture.shared(ops, x, add) if mixture.shared else add)


@dataclass(frozen=True)
class FollowingBlocks:
    """Those between one mixer and the next, if any. Each has its own norm and residual sum."""

    blocks: Sequence[tuple[RowWise, Mlp]]

    def __call__(self, ops: Ops, x: Rows, add: Rows | None = None) -> Rows:
        assert add is x
        for norm, mlp in self.blocks:
            x = mlp(ops, norm(ops, x), add=x)
        return x


class NemotronH(Dense):
    neutral: ClassVar = {
        **dict.fromkeys(("attention_bias", "mlp_bias", "use_bias"), False),
        "use_conv_bias": True,
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "sliding_window": None,
    }

    def check(self) -> None:
        super().check()
        config = self.config
        require_sizes(
            config, "mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel"
        )
        require_multiple(config, "mamba_num_heads", "n_groups")
        require_attention(config)
        if config.layer_types[0] not in MIXERS:
            raise CheckpointError("the first of layers_block_type must be Mamba or attention")

    def layers(self) -> list[Layer]:
        kinds = self.config.layer_types
        starts = [index for index, kind in enumerate(kinds) if kind in MIXERS]
        return [
            Layer(
                attention_norm=self.norm(f"{self._block(start)}.norm"),
                attention=self.mixer(f"{self._block(start)}.mixer", start),
                rope=None,
                mlp_norm=unchanged,
                mlp=FollowingBlocks([self._feed_forward(index) for index in range(start + 1, stop)]),
            )
            for start, stop in zip(starts, [*starts[1:], len(kinds)], strict=True)
        ]

    def mixer(self, prefix: str, index: int) -> Mixer:
        config = self.config
        if config.layer_types[index] == "full_attention":
            return self.attention(prefix, self.attention_spec(index))
        spec = Recurrence(
            key_heads=config.n_groups,
            value_heads=config.mamba_num_heads,
            key_dim=config.ssm_state_size,
            value_dim=config.mamba_head_dim,
            taps=config.conv_kernel,
            layer=index,
        )
        return Mamba(self.weights, prefix, spec, self.width, config, self.eps)

    @property
    def eps(self) -> float:
        return float(self.config.layer_norm_epsilon)

    def _block(self, index: int) -> str:
        return f"{self.prefix}.layers.{index}"

    def _feed_forward(self, index: int) -> tuple[RowWise, Mlp]:
        norm, prefix = self.norm(f"{self._block(index)}.norm"), f"{self._block(index)}.mixer"
        if self.config.layer_types[index] == "moe":
            return norm, self._mixture(prefix)
        return norm, self._mlp(prefix, self.inner)

    def _mlp(self, prefix: str, inner: int) -> Mlp:
        return SquaredReluMlp(
            self._linear(prefix, "up_proj", inner, self.width),
            self._linear(prefix, "down_proj", self.width, inner),
        )

    def _mixture(self, prefix: str) -> Mlp:
        config, weights = self.config, self.weights
        require_sizes(config, "moe_intermediate_size", "moe_shared_expert_intermediate_size")
        width, inner = config.moe_latent_size or self.width, config.moe_intermediate_size
        mixture = Mixture(
            SigmoidRouter.load(weights, prefix, config),
            load_experts(
                weights, prefix, config.n_routed_experts, width, inner, "relu", widening=["up_proj"]
            ),
            self._mlp(f"{prefix}.shared_experts", config.moe_shared_expert_intermediate_size),
        )
        if config.moe_latent_size is None:
            return mixture
        narrow = self._linear(prefix, "fc1_latent_proj", width, self.width)
        return LatentMixture(mixture, narrow, self._linear(prefix, "fc2_latent_proj", self.width, width))

    def _linear(self, prefix: str, name: str, outputs: int, inputs: int) -> Linear:
        return Linear.load(self.weights, prefix, {name: outputs}, inputs, bias=False)


class NemotronHGguf(MambaGguf):
    name = model_type = "nemotron_h"
    layer_modules: ClassVar = mamba_modules("mixer") | {
        "attn_norm": "norm",
        "attn_output": "mixer.o_proj",
        "ffn_gate_inp": "mixer.gate",
        **{f"attn_{part}": f"mixer.{part}_proj" for part in "qkv"},
        **{f"ffn_{part}": f"mixer.{part}_proj" for part in ("up", "down")},
        **{f"ffn_{part}_exps": f"mixer.experts.*.{part}_proj" for part in ("up", "down")},
        **{f"ffn_{part}_shexp": f"mixer.shared_experts.{part}_proj" for part in ("up", "down")},
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    }
    paired_rope = True  # the converter moves the rows, though there is no rope

    def settings(self) -> Settings:
        settings, spec = super().settings(), self.recurrence
        del settings["rope_parameters"], settings["num_hidden_layers"]
        self.keys.get("rope.dimension_count")  # of no use without rope
        return settings | {
            "layers_block_type": [self._kind(layer) for layer in range(self.layers)],
            "layer_norm_epsilon": settings["rms_norm_eps"] or self.keys.get("attention.layer_norm_epsilon"),
            "n_groups": spec.key_heads,
            "mamba_num_heads": spec.value_heads,
            "conv_kernel": spec.taps,
            "ssm_state_size": spec.key_dim,
            "mamba_head_dim": spec.value_dim,
        }

    def _kind(self, layer: int) -> str:
        kinds = {"ssm_out": "linear_attention", "attn_output": "full_attention", "ffn_gate_inp": "moe"}
        return next((kinds[x] for x in kinds if f"blk.{layer}.{x}.weight" in self.stored), "mlp")


class NemotronHMoeGguf(NemotronHGguf):
    name = "nemotron_h_moe"

    def settings(self) -> Settings:
        return (
            super().settings()
            | self.sigmoid_experts()
            | {
                "moe_shared_expert_intermediate_size": self.keys.size("expert_shared_feed_forward_length"),
                "moe_latent_size": self.keys.size("moe_latent_size", 0, least=0) or None,
            }
        )
