"""BERT, RoBERTa and XLM-RoBERTa: encoders whose norms come after each residual sum."""

from typing import Any

from truestep.backends.cache import CacheGroup, Full
from truestep.backends.protocol import Head, Ops, Rows
from truestep.checkpoints.naming import Naming
from truestep.checkpoints.sentence import ROBERTAS, position_padding
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models.blocks import LayerNorm, Linear, PlainMlp, SelfAttention, bidirectional, find_activation
from truestep.models.checks import require_multiple, require_neutral, require_sizes
from truestep.models.family import Family

SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("max_position_embeddings", "type_vocab_size"),
)
NEUTRAL = {"is_decoder": False, "add_cross_attention": False, "position_embedding_type": "absolute"}


class EncoderLayer:
    def __init__(self, config: Any, weights: Weights, prefix: str) -> None:
        width, eps = config.hidden_size, config.layer_norm_eps
        qkv = dict.fromkeys(("query", "key", "value"), width)
        self.attention = SelfAttention(
            spec=bidirectional(width, config.num_attention_heads),
            qkv=Linear.load(weights, f"{prefix}.attention.self", qkv, width, True),
            output=Linear.load(weights, f"{prefix}.attention.output", {"dense": width}, width, True),
        )
        self.attention_norm = LayerNorm.load(weights, f"{prefix}.attention.output.LayerNorm", width, eps)
        widths, activation = (width, config.intermediate_size, width), find_activation(config.hidden_act)
        self.mlp = PlainMlp(weights, prefix, ("intermediate.dense", "output.dense"), widths, activation)
        self.mlp_norm = LayerNorm.load(weights, f"{prefix}.output.LayerNorm", width, eps)

    def __call__(self, ops: Ops, x: Rows, last: bool) -> Rows:
        attended = self.attention(ops, x, None)
        if last:  # nothing later looks across rows
            x, attended = ops.readout_rows(x), ops.readout_rows(attended)
        x = self.attention_norm(ops, self.attention.output(ops, attended, add=x))
        return self.mlp_norm(ops, self.mlp(ops, x, add=x))


class Encoder:
    head: Head | None = None
    image_width = 0
    cache_groups: tuple[CacheGroup, ...] = (Full(()),)

    def __init__(self, config: Any, weights: Weights) -> None:
        require_sizes(config, *SIZES)
        require_multiple(config, "hidden_size", "num_attention_heads")
        require_neutral(config, NEUTRAL)
        padding, slots = position_padding(config), config.max_position_embeddings
        self.vocab_size: int = config.vocab_size
        self.hidden_size: int = config.hidden_size
        self.max_positions: int = slots if padding is None else slots - padding - 1
        if self.max_positions < 1:
            raise CheckpointError(f"max_position_embeddings must be above pad_token_id + 1, not {slots}")

        base, width = _base(config.model_type), self.hidden_size
        tables = f"{base}embeddings"
        self.words = weights.table(f"{tables}.word_embeddings", self.vocab_size, width)
        positions = weights.host_table(f"{tables}.position_embeddings", slots, width)
        types = weights.host_table(f"{tables}.token_type_embeddings", config.type_vocab_size, width)
        # Only the second text of a pair has another type than the first.
        self.positions = weights.computed_table(f"{tables}.position_embeddings", positions + types[:1])
        self.norm = LayerNorm.load(weights, f"{tables}.LayerNorm", width, config.layer_norm_eps)
        self.layers = [
            EncoderLayer(config, weights, f"{base}encoder.layer.{index}")
            for index in range(config.num_hidden_layers)
        ]

    def forward(self, ops: Ops) -> Rows:
        with ops.scope("the embedding"):
            x = self.norm(ops, ops.add(ops.embed(self.words), ops.embed_positions(self.positions)))
        for index, layer in enumerate(self.layers):
            with ops.scope(f"layer {index}"):
                x = layer(ops, x, last=layer is self.layers[-1])
        return x


def _base(model_type: str) -> str:
    return "roberta." if model_type in ROBERTAS else "bert."


def _family(model_type: str) -> Family:
    naming = Naming(
        base=_base(model_type),
        table="word_embeddings",
        replaced={".gamma": ".weight", ".beta": ".bias"},
        # The heads of pretraining, and buffers that old checkpoints saved. A classifier is refused.
        ignored=("pooler.*", "cls.*", "lm_head.*", "embeddings.position_ids", "embeddings.token_type_ids"),
        exact=("embeddings.position_embeddings", "embeddings.token_type_embeddings"),
    )
    return Family(Encoder, naming=naming, generates=False)


FAMILIES = {model_type: _family(model_type) for model_type in ("bert", *ROBERTAS)}
