"""Loading the usual decoder: RMS norms, attention with rope, and gated MLPs."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, cast

from truestep.backends.cache import Attention
from truestep.backends.protocol import Activation, Head, Matrix, Rope
from truestep.checkpoints.checkpoint import is_tied
from truestep.checkpoints.naming import HEAD, Naming
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models.blocks import GatedMlp, Linear, Mlp, RmsNorm, RowWise, SelfAttention, find_activation
from truestep.models.checks import require_multiple, require_neutral, require_sizes
from truestep.models.decoder import Decoder, Layer, Mixer
from truestep.models.rope import Parameters, make_rope

SIZES = (
    *("vocab_size", "hidden_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
)
NEUTRAL = {"use_bidirectional_attention": False, "is_causal": True}
TEXT = "model.language_model"  # the decoder's prefix in a checkpoint that also sees images
# For such a checkpoint in LLaVA's layout, of which only the decoder is loaded.
WITHOUT_TOWER = Naming(
    base="model.",
    renamed={f"{TEXT}.": "language_model.model.", HEAD: f"language_model.{HEAD}"},
    ignored=("vision_tower.*", "multi_modal_projector.*"),
)


class Dense:
    """A family subclasses this and overrides what differs. A method loads the part that it is named for."""

    prefix = "model"
    neutral: ClassVar[Mapping[str, object]] = {}  # fields that are refused unless they have these values
    qk_norm = False
    qk_norm_spans_heads = False  # else each head is normalised by itself
    partial_rope = False
    norm_offset = 0  # added to the weights of norms

    def __init__(self, config: Any, weights: Weights, prefix: str | None = None) -> None:
        self.prefix = prefix or self.prefix
        self.ropes: dict[str, Rope] = {}  # by layer type
        self.whole_config, self.weights = config, weights
        self.config = self.text_config()
        self.check()
        self.width: int = self.config.hidden_size
        head_dim = getattr(self.config, "head_dim", None)
        self.head_dim: int = head_dim or self.width // self.config.num_attention_heads

    @classmethod
    def load(cls, config: Any, weights: Weights) -> Decoder:
        return cls(config, weights).decoder()

    def text_config(self) -> Any:
        return self.whole_config.get_text_config()

    def check(self) -> None:
        config = self.config
        require_sizes(config, *SIZES)
        require_multiple(config, "num_attention_heads", "num_key_value_heads")
        require_neutral(config, {**NEUTRAL, **self.neutral})
        if getattr(config, "head_dim", None) is None:
            require_multiple(config, "hidden_size", "num_attention_heads")
        else:
            require_sizes(config, "head_dim")

    def decoder(self) -> Decoder:
        config, prefix = self.config, self.prefix
        layers = self.layers()
        table, head = self.weights.table_and_head(
            f"{prefix}.embed_tokens", HEAD, config.vocab_size, self.width, is_tied(self.whole_config)
        )
        return Decoder(
            vocab_size=config.vocab_size,
            hidden_size=self.width,
            max_positions=config.max_position_embeddings,
            table=table,
            layers=layers,
            norm=self.final_norm(),
            head=self.head(Matrix(head)) if self.weights.has_head else None,
        )

    def head(self, weight: Matrix) -> Head:
        return Head(weight)

    def final_norm(self) -> RowWise:
        return self.norm(f"{self.prefix}.norm")

    def norm(self, module: str, width: int | None = None) -> RmsNorm:
        weight = self.weights.vector({f"{module}.weight": width or self.width}, plus=self.norm_offset)
        return RmsNorm(weight, self.eps)

    def layers(self) -> list[Layer]:
        count = self.config.num_hidden_layers
        return [self.layer(f"{self.prefix}.layers.{index}", index) for index in range(count)]

    def layer(self, prefix: str, index: int) -> Layer:
        return Layer(
            attention_norm=self.norm(f"{prefix}.input_layernorm"),
            attention=self.mixer(prefix, index),
            rope=self.layer_rope(index),
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm"),
            mlp=self.mlp(f"{prefix}.mlp", index),
        )

    def mixer(self, prefix: str, index: int) -> Mixer:
        return self.attention(f"{prefix}.self_attn", self.attention_spec(index))

    def attention_spec(self, index: int) -> Attention:
        return Attention(
            heads=self.config.num_attention_heads,
            kv_heads=self.config.num_key_value_heads,
            head_dim=self.head_dim,
            scale=1 / math.sqrt(self.head_dim),
            layer=index,
            window=self.window(index),
        )

    def window(self, index: int) -> int | None:
        return None

    def attention(self, prefix: str, spec: Attention) -> SelfAttention:
        return SelfAttention(
            spec=spec,
            qkv=self.qkv(prefix, spec),
            output=self.output(prefix, spec.heads * spec.head_dim),
            qk_norms=self.qk_norms(prefix, spec) if self.qk_norm else None,
        )

    def qkv(self, prefix: str, spec: Attention) -> Linear:
        return Linear.load(self.weights, prefix, qkv_widths(spec), self.width, self.attention_bias)

    def output(self, prefix: str, inputs: int) -> Linear:
        return Linear.load(self.weights, prefix, {"o_proj": self.width}, inputs, self.attention_bias)

    def qk_norms(self, prefix: str, spec: Attention) -> tuple[RmsNorm, RmsNorm]:
        heads, kv_heads = (spec.heads, spec.kv_heads) if self.qk_norm_spans_heads else (1, 1)
        return (
            self.norm(f"{prefix}.q_norm", heads * spec.head_dim),
            self.norm(f"{prefix}.k_norm", kv_heads * spec.head_dim),
        )

    def mlp(self, prefix: str, index: int) -> Mlp:
        return GatedMlp(self.weights, prefix, self.width, self.inner, self.activation)

    def layer_rope(self, index: int) -> Rope | None:
        return self.rope

    def rope_by_type(self, index: int) -> Rope:
        """For a config that has rope parameters for each type of layer."""
        kind = layer_type(self.config, index, "sliding_attention")
        if kind not in self.ropes:
            self.ropes[kind] = self.make_rope(self.config.rope_parameters[kind])
        return self.ropes[kind]

    @cached_property
    def rope(self) -> Rope:
        return self.make_rope(self.config.rope_parameters)

    def make_rope(self, parameters: Parameters) -> Rope:
        return make_rope(parameters, self.rope_width(parameters), self.config.max_position_embeddings)

    def rope_width(self, parameters: Parameters) -> int:
        """The columns of a head that turn."""
        share = parameters.get("partial_rotary_factor")
        if share in (None, 1):
            return self.head_dim
        if not (
            self.partial_rope and isinstance(share, float) and 2 <= self.head_dim * share < self.head_dim
        ):
            kind = self.config.model_type
            raise CheckpointError(f"partial_rotary_factor={share!r} is not supported for {kind}")
        return int(self.head_dim * share)

    @property
    def eps(self) -> float:
        return cast(float, self.config.rms_norm_eps)

    @property
    def attention_bias(self) -> bool:
        return bool(getattr(self.config, "attention_bias", False))

    @property
    def inner(self) -> int:
        require_sizes(self.config, "intermediate_size")
        return int(self.config.intermediate_size)

    @property
    def activation(self) -> Activation:
        return find_activation(self.config.hidden_act)


def qkv_widths(spec: Attention) -> dict[str, int]:
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    return {"q_proj": queries, "k_proj": keys, "v_proj": keys}


def shared_window(config: Any) -> int | None:
    """For a family whose layers all slide, or none does."""
    if config.sliding_window is not None:
        require_sizes(config, "sliding_window")
    return cast(int | None, config.sliding_window)


def window_by_type(config: Any, index: int) -> int | None:
    if layer_type(config, index, "sliding_attention") == "full_attention":
        return None
    require_sizes(config, "sliding_window")
    return shared_window(config)


def layer_type(config: Any, index: int, other: str) -> str:
    """Full attention, or the one other type that the family has."""
    if (kind := config.layer_types[index]) not in ("full_attention", other):
        raise CheckpointError(f"{kind!r} in layer_types is not supported for {config.model_type}")
    return str(kind)
