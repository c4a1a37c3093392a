"""Gemma 4's text model, dense or with experts, and the E sizes.

Its full layers have wider heads than its sliding ones. In the E sizes, the last layers attend to the keys and
values of earlier ones, and each layer is given an embedding of its own for each token.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from truestep.backends.cache import Attention
from truestep.backends.protocol import Activation, Experts, Matrix, Ops, Rope, Rows, Vector
from truestep.checkpoints.gguf.architecture import (
    LAYER_MODULES,
    MLP,
    MODULES,
    ROPE_DIVISORS,
    SANDWICH_NORMS,
    Architecture,
    Settings,
)
from truestep.checkpoints.gguf.tensors import split_rows
from truestep.checkpoints.naming import Naming
from truestep.checkpoints.tensors import StoredTensor
from truestep.errors import CheckpointError
from truestep.models.blocks import (
    Chain,
    GatedMlp,
    Linear,
    Mlp,
    RmsNorm,
    RowWise,
    Scale,
    SelfAttention,
    unchanged,
)
from truestep.models.checks import require_multiple, require_sizes
from truestep.models.decoder import Decoder, Layer, SandwichLayer
from truestep.models.dense import TEXT, layer_type, qkv_widths
from truestep.models.family import Family
from truestep.models.gemma2 import Gemma2
from truestep.models.gemma_vision import EMBEDDER, UNIFIED, VISION, Gemma4Tower, load_unified_tower
from truestep.models.mixture import SoftmaxRouter, expert_counts, load_experts
from truestep.models.rope import make_rope, proportional_rope

TEXT_NAMING = Naming(
    base="model.", table=("embed_tokens", "embed_tokens_per_layer"), exact=("*.router.proj",)
)
NAMING = replace(
    TEXT_NAMING, tower=(f"{VISION}.", f"{EMBEDDER}."), ignored=("audio_tower.*", "embed_audio.*")
)
UNIFIED_NAMING = replace(
    NAMING,
    tower=(f"{UNIFIED}.", f"{EMBEDDER}."),
    # The files' names are kept, since transformers' own would put both parts under one prefix.
    replaced={
        **{f"embed_vision.{part}": f"vision_embedder.{part}" for part in ("patch_", "pos_")},
        "embed_vision.multimodal_embedder.": "embed_vision.",
    },
)
WITHOUT_TOWERS = replace(
    TEXT_NAMING, ignored=("vision_tower.*", "vision_embedder.*", "embed_vision.*", *NAMING.ignored)
)
PER_LAYER_FIELDS = frozenset({"head_dim", "num_key_value_heads"})

KeysAndValues = dict[Attention, tuple[Rows, Rows]]  # of the layers so far


@dataclass(frozen=True, kw_only=True)
class SharingAttention(SelfAttention):
    """`qkv` gives queries, then keys unless they are an earlier layer's, then values unless keys serve."""

    query_norm: RmsNorm
    kv_norms: tuple[RmsNorm, RmsNorm] | None

    def share(self, ops: Ops, x: Rows, angles: Rows, earlier: KeysAndValues) -> Rows:
        spec, projected = self.spec, self.qkv(ops, x)
        queries, keys, _ = qkv_widths(spec).values()
        q, *kv = ops.split(projected, [queries] + [keys] * ((projected.width - queries) // keys))
        if self.kv_norms:
            k, v = self.kv_norms[0](ops, kv[0]), self.kv_norms[1](ops, kv[-1])
            earlier[spec] = ops.rope(k, angles, spec.head_dim), v
        # A layer that shares writes the same keys and values to the same place in the cache again.
        return self.mix(ops, ops.rope(self.query_norm(ops, q), angles, spec.head_dim), *earlier[spec])


@dataclass(frozen=True, kw_only=True)
class BesideExperts:
    """An MLP and a mixture side by side, each between norms of its own."""

    mlp_norms: tuple[RowWise, RowWise]
    mlp: Mlp
    router_norm: RowWise
    router: SoftmaxRouter
    expert_scales: Vector
    expert_norms: tuple[RowWise, RowWise]
    experts: Experts

    def __call__(self, ops: Ops, x: Rows, add: Rows | None = None) -> Rows:
        dense = self.mlp_norms[1](ops, self.mlp(ops, self.mlp_norms[0](ops, x)))
        chosen, shares = self.router(ops, self.router_norm(ops, x))
        shares = ops.mul(shares, ops.gather(self.expert_scales, chosen))
        sparse = ops.experts(self.expert_norms[0](ops, x), chosen, shares, self.experts)
        total = ops.add(dense, self.expert_norms[1](ops, sparse))
        return total if add is None else ops.add(total, add)


@dataclass(frozen=True, kw_only=True)
class Injection:
    """Adds a layer's own embedding of each token to the residual stream, through a gate."""

    gate: Linear
    activation: Activation
    output: RowWise

    def __call__(self, ops: Ops, x: Rows, own: Rows) -> Rows:
        return ops.add(x, self.output(ops, ops.activate(self.gate(ops, x), self.activation, times=own)))


@dataclass(frozen=True, kw_only=True)
class Gemma4Layer(SandwichLayer):
    attention: SharingAttention
    rope: Rope
    injection: Injection | None
    factor: float  # on the whole residual stream


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddings:
    table: Matrix
    projection: RowWise  # of the token's main embedding
    width: int  # for each layer
    padding: int  # the token that stands for an image's rows

    def __call__(self, ops: Ops, x: Rows) -> Sequence[Rows]:
        projected, looked_up = self.projection(ops, x), ops.embed_tokens(self.table, self.padding)
        both = ops.add(projected, ops.scale(looked_up, math.sqrt(self.width)))
        return ops.split(ops.scale(both, math.sqrt(0.5)), [self.width] * (both.width // self.width))


@dataclass(frozen=True, kw_only=True)
class Gemma4Decoder(Decoder):
    layers: Sequence[Gemma4Layer]
    layer_embeddings: LayerEmbeddings | None

    def forward(self, ops: Ops) -> Rows:
        with ops.scope("the embedding"):
            x = self._embed(ops)
            own = self.layer_embeddings(ops, x) if self.layer_embeddings else ()
            angles = {
                rope: ops.rope_angles(rope) for rope in dict.fromkeys(layer.rope for layer in self.layers)
            }
        earlier: KeysAndValues = {}
        for index, layer in enumerate(self.layers):
            with ops.scope(f"layer {index}"):
                attended = layer.attention.share(
                    ops, layer.attention_norm(ops, x), angles[layer.rope], earlier
                )
                needed = Ops.readout_rows if layer is self.layers[-1] else unchanged
                x = layer.finish(ops, needed(ops, x), needed(ops, attended))
                if layer.injection:
                    x = layer.injection(ops, x, needed(ops, own[index]))
                x = ops.scale(x, layer.factor)
        with ops.scope("the final norm"):
            return self.norm(ops, x)


class Gemma4(Gemma2):
    neutral: ClassVar = {"use_bidirectional_attention": "vision"}  # which is within images alone
    norm_offset = 0

    def text_config(self) -> Any:
        """As the first layer sees it: transformers refuses to read a field that differs between layers."""
        return self._layer_config(0)

    def check(self) -> None:
        super().check()
        config = self.config
        if not 0 <= config.num_kv_shared_layers < config.num_hidden_layers:
            raise CheckpointError("num_kv_shared_layers must be from 0 to one less than num_hidden_layers")
        if self._has_layer_embeddings and config.vocab_size_per_layer_input != config.vocab_size:
            raise CheckpointError("vocab_size_per_layer_input must equal vocab_size")

    def decoder(self) -> Decoder:
        embeddings = self._layer_embeddings() if self._has_layer_embeddings else None
        return Gemma4Decoder(**vars(super().decoder()), layer_embeddings=embeddings)

    def layer(self, prefix: str, index: int) -> Layer:
        config, sparse = self.config, getattr(self.config, "enable_moe_block", False)
        before_mlp = self.norm(f"{prefix}.pre_feedforward_layernorm")
        doubled = config.use_double_wide_mlp and self._source(index) != index
        mlp = GatedMlp(
            self.weights, f"{prefix}.mlp", self.width, self.inner * (2 if doubled else 1), self.activation
        )
        return Gemma4Layer(
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            attention=self._attention(f"{prefix}.self_attn", index),
            after_attention=self.norm(f"{prefix}.post_attention_layernorm"),
            rope=self._rope(index),
            mlp_norm=unchanged if sparse else before_mlp,
            mlp=self._beside_experts(prefix, before_mlp, mlp) if sparse else mlp,
            after_mlp=self.norm(f"{prefix}.post_feedforward_layernorm"),
            injection=self._injection(prefix) if self._has_layer_embeddings else None,
            factor=self.weights.host_vector(f"{prefix}.layer_scalar", 1).item(),
        )

    def attention_spec(self, index: int) -> Attention:
        own = self._layer_config(index)
        require_sizes(own, "head_dim", "num_key_value_heads")
        require_multiple(own, "num_attention_heads", "num_key_value_heads")
        return Attention(
            heads=own.num_attention_heads,
            kv_heads=own.num_key_value_heads,
            head_dim=own.head_dim,
            scale=1.0,
            layer=index,
            window=self.window(index),
            # An image's tokens see each other in the sliding layers alone.
            looks_ahead=own.use_bidirectional_attention == "vision" and self.window(index) is not None,
        )

    @property
    def _has_layer_embeddings(self) -> bool:
        return bool(getattr(self.config, "hidden_size_per_layer_input", 0))

    def _layer_config(self, index: int) -> Any:
        return self.whole_config.get_text_config().per_layer_config[index]

    def _source(self, index: int) -> int:
        """The layer whose keys and values this one attends to: the last of its type that has its own."""
        kinds = self.config.layer_types
        owners = range(min(index + 1, len(kinds) - self.config.num_kv_shared_layers))
        if (source := max((owner for owner in owners if kinds[owner] == kinds[index]), default=None)) is None:
            raise CheckpointError(f"num_kv_shared_layers leaves no {kinds[index]} layer with keys of its own")
        return source

    def _attention(self, prefix: str, index: int) -> SharingAttention:
        weights, spec = self.weights, self.attention_spec(self._source(index))
        widths, kv_norms = qkv_widths(spec), None
        if spec.layer == index:
            unscaled = weights.computed_vector(prefix, np.ones(spec.head_dim, np.float32))
            kv_norms = self.norm(f"{prefix}.k_norm", spec.head_dim), RmsNorm(unscaled, self.eps)
            if self.config.attention_k_eq_v and spec.window is None:
                del widths["v_proj"]
        else:
            del widths["k_proj"], widths["v_proj"]
            weights.skip(f"{prefix}.[kv]_*")  # published checkpoints have them all the same
        return SharingAttention(
            spec=spec,
            qkv=Linear.load(weights, prefix, widths, self.width, self.attention_bias),
            output=self.output(prefix, spec.heads * spec.head_dim),
            query_norm=self.norm(f"{prefix}.q_norm", spec.head_dim),
            kv_norms=kv_norms,
        )

    def _rope(self, index: int) -> Rope:
        kind = layer_type(self.config, index, "sliding_attention")
        if kind not in self.ropes:
            parameters = self.config.rope_parameters.get(kind) or {}
            width = self._layer_config(index).head_dim
            if parameters.get("rope_type") == "proportional":
                self.ropes[kind] = proportional_rope(parameters, width)
            else:
                self.rope_width(parameters)  # refuses a partial_rotary_factor
                self.ropes[kind] = make_rope(parameters, width, self.config.max_position_embeddings)
        return self.ropes[kind]

    def _beside_experts(self, prefix: str, before_mlp: RowWise, mlp: Mlp) -> BesideExperts:
        config, weights, width, router = self.config, self.weights, self.width, f"{prefix}.router"
        count, top_k = expert_counts(config, chosen="top_k_experts")
        require_sizes(config, "moe_intermediate_size")
        router_norm = RmsNorm(weights.vector({f"{router}.scale": width}), self.eps)
        return BesideExperts(
            mlp_norms=(before_mlp, self.norm(f"{prefix}.post_feedforward_layernorm_1")),
            mlp=mlp,
            router_norm=Chain([router_norm, Scale(1 / math.sqrt(width))]),
            router=SoftmaxRouter(Linear.load(weights, router, {"proj": count}, width, bias=False), top_k),
            expert_scales=weights.vector({f"{router}.per_expert_scale": count}),
            expert_norms=(
                self.norm(f"{prefix}.pre_feedforward_layernorm_2"),
                self.norm(f"{prefix}.post_feedforward_layernorm_2"),
            ),
            experts=load_experts(
                weights, prefix, count, width, config.moe_intermediate_size, self.activation
            ),
        )

    def _injection(self, prefix: str) -> Injection:
        weights, own = self.weights, self.config.hidden_size_per_layer_input
        output = Linear.load(weights, prefix, {"per_layer_projection": self.width}, own, bias=False)
        return Injection(
            gate=Linear.load(weights, prefix, {"per_layer_input_gate": own}, self.width, bias=False),
            activation=self.activation,
            output=Chain([output, self.norm(f"{prefix}.post_per_layer_input_norm")]),
        )

    def _layer_embeddings(self) -> LayerEmbeddings:
        config, weights, prefix = self.config, self.weights, self.prefix
        require_sizes(config, "hidden_size_per_layer_input")
        own = config.hidden_size_per_layer_input
        total = own * config.num_hidden_layers
        projection = Linear.load(
            weights, prefix, {"per_layer_model_projection": total}, self.width, bias=False
        )
        norm = self.norm(f"{prefix}.per_layer_projection_norm", own)
        return LayerEmbeddings(
            table=weights.table(f"{prefix}.embed_tokens_per_layer", config.vocab_size, total),
            projection=Chain([projection, Scale(1 / math.sqrt(self.width)), norm]),
            width=own,
            padding=config.pad_token_id or 0,
        )


class Gemma4Vl(Gemma4):
    """From a checkpoint that also sees images, and may hear."""

    prefix = TEXT


_TEXT_ALONE = Family(Gemma4.load, naming=TEXT_NAMING, per_layer_fields=PER_LAYER_FIELDS)
_WITHOUT_IMAGES = Family(Gemma4Vl.load, naming=WITHOUT_TOWERS, per_layer_fields=PER_LAYER_FIELDS)
_WHOLE = replace(_WITHOUT_IMAGES, load_tower=Gemma4Tower.load, naming=NAMING, without_images=_WITHOUT_IMAGES)
# A unified checkpoint differs only in how it takes images and sound.
_UNIFIED = replace(_WHOLE, load_tower=load_unified_tower, naming=UNIFIED_NAMING)
FAMILIES = {"gemma4_text": _TEXT_ALONE, "gemma4": _WHOLE, "gemma4_unified": _UNIFIED}


class Gemma4Gguf(Architecture):
    name, model_type = "gemma4", "gemma4_text"
    towers: ClassVar = {"gemma4v": "gemma4", "gemma4uv": "gemma4_unified"}
    modules: ClassVar = MODULES | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    layer_modules: ClassVar = (
        LAYER_MODULES
        | SANDWICH_NORMS
        | {
            "layer_output_scale.weight": "layer_scalar",
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
            "ffn_gate_inp": "router.proj",
            "ffn_gate_inp.scale": "router.scale",
            "ffn_down_exps.scale": "router.per_expert_scale",
            **{f"ffn_{part}_exps": f"experts.*.{part}_proj" for part in MLP},
            **{
                f"{x}_ffw_norm_{n}": f"{x}_feedforward_layernorm_{n}" for x in ("pre", "post") for n in (1, 2)
            },
        }
    )
    rope_theta = 1e6
    end_tokens = frozenset({"<eos>", "<turn|>", "<|tool_response>"})

    def settings(self) -> Settings:
        keys, settings = self.keys, super().settings() | self.windows(period=6)
        if "full_attention" not in settings["layer_types"]:
            raise keys.unsupported("attention.sliding_window_pattern")
        full = settings["layer_types"].index("full_attention")
        settings |= {
            "head_dim": keys.size("attention.key_length_swa"),
            "global_head_dim": self.head_dim,
            "num_global_key_value_heads": self._kv_heads(full),
            "attention_k_eq_v": not any(f"blk.{full}.attn_{x}.weight" in self.stored for x in ("v", "qkv")),
            "num_kv_shared_layers": keys.size("attention.shared_kv_layers", 0, least=0),
            "use_double_wide_mlp": isinstance(keys.get("feed_forward_length"), list),
            "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", 0, least=0),
            "vocab_size_per_layer_input": settings["vocab_size"],
            "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
        }
        keys.require("rope.dimension_count_swa", settings["head_dim"])
        if keys.get("expert_count"):
            experts = self.experts()
            settings |= {
                "enable_moe_block": True,
                "top_k_experts": experts.pop("num_experts_per_tok"),
            } | experts
        return settings

    def rope(self) -> Settings:
        """A pair that does not turn has a huge divisor."""
        divisors = self.take_numbers(ROPE_DIVISORS, self.head_dim // 2) or [1.0]
        full = super().rope() | {"rope_type": "proportional", "partial_rotary_factor": self._share(divisors)}
        return self.ropes_by_type(full)

    def unfuse(self, layer: int, module: str, tensor: StoredTensor) -> Mapping[str, StoredTensor]:
        if module != "attn_qkv":
            return {module: tensor}
        kv_heads = self._kv_heads(layer)
        head_dim = tensor.shape[0] // (self.heads + 2 * kv_heads)
        parts = split_rows(tensor, *(count * head_dim for count in (self.heads, kv_heads, kv_heads)))
        return dict(zip(("attn_q", "attn_k", "attn_v"), parts, strict=True))

    def _kv_heads(self, layer: int) -> int:
        key = "attention.head_count_kv"
        return (
            self.keys.numbers(key, layer + 1)[layer]
            if isinstance(self.keys.get(key), list)
            else self.kv_heads
        )

    def _share(self, divisors: list[float]) -> float:
        turning = divisors.count(1)
        if not all(divisor > 1e20 for divisor in divisors[turning:]):
            raise CheckpointError(f"{ROPE_DIVISORS} in {self.keys.file.name} must be ones, then huge numbers")
        return min((turning + 0.5) / len(divisors), 1.0)  # half a pair more, so that it never rounds down
