"""BERT, RoBERTa and XLM-RoBERTa: encoders whose norms come after each residual sum, and their classifiers."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from truestep.backends.protocol import Ops, Rows
from truestep.checkpoints.gguf.architecture import Architecture, Settings
from truestep.checkpoints.gguf.tensors import reshaped
from truestep.checkpoints.naming import Naming
from truestep.checkpoints.sentence import ROBERTAS, names_a_classifier, position_padding
from truestep.checkpoints.tensors import StoredTensor
from truestep.checkpoints.weights import Weights
from truestep.errors import CheckpointError
from truestep.models.blocks import (
    Chain,
    LayerNorm,
    Linear,
    PlainMlp,
    RowWise,
    SelfAttention,
    bidirectional,
    find_activation,
    unchanged,
)
from truestep.models.checks import require_multiple, require_neutral, require_sizes
from truestep.models.decoder import Decoder, Layer
from truestep.models.family import Family
from truestep.scores import Floats

SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    "max_position_embeddings",
)
NEUTRAL = {"is_decoder": False, "add_cross_attention": False, "position_embedding_type": "absolute"}


@dataclass(frozen=True, kw_only=True)
class PostNormLayer(Layer):
    """Its `attention_norm` leaves the rows unchanged, and `mlp_norm` changes the residual stream itself."""

    output_norm: RowWise

    def finish(self, ops: Ops, x: Rows, attended: Rows) -> Rows:
        x = self.mlp_norm(ops, self.attention.output(ops, attended, add=x))
        return self.output_norm(ops, self.mlp(ops, x, add=x))


class Bert:
    """Loads an encoder. A family subclasses this and overrides what differs, as decoders do with `Dense`."""

    def __init__(self, config: Any, weights: Weights) -> None:
        require_sizes(config, *SIZES)
        require_multiple(config, "hidden_size", "num_attention_heads")
        require_neutral(config, NEUTRAL)
        self.config, self.weights, self.base = config, weights, base_of(config.model_type)
        self.width: int = config.hidden_size
        self.reranks = names_a_classifier(config) and weights.holds(f"{self.base}classifier.*")

    @classmethod
    def load(cls, config: Any, weights: Weights) -> Decoder:
        return cls(config, weights).encoder()

    def encoder(self) -> Decoder:
        config, tables = self.config, f"{self.base}embeddings"
        padding, slots = position_padding(config), config.max_position_embeddings
        if padding is not None and slots <= padding + 1:
            raise CheckpointError(f"max_position_embeddings must be above pad_token_id + 1, not {slots}")
        if not self.reranks:
            self.weights.skip(f"{self.base}pooler.*")
        return Decoder(
            vocab_size=config.vocab_size,
            hidden_size=self.width,
            max_positions=slots if padding is None else slots - padding - 1,
            table=self.weights.table(f"{tables}.word_embeddings", config.vocab_size, self.width),
            position_table=self.weights.computed_table(
                f"{tables}.position_embeddings", self.positions(tables)
            ),
            embedding_norm=self.norm(f"{tables}.LayerNorm"),
            layers=[self.layer(index) for index in range(config.num_hidden_layers)],
            norm=self.classifier() if self.reranks else unchanged,
            head=None,
        )

    def positions(self, tables: str) -> Floats:
        """What each position adds to a token, for one token type after another."""
        require_sizes(self.config, "type_vocab_size")
        positions = self.learned_positions(tables)
        types = self.weights.host_table(
            f"{tables}.token_type_embeddings", self.config.type_vocab_size, self.width
        )
        used = types[: 2 if self.reranks else 1]  # only the second text of a pair has another type
        return np.asarray(positions + used[:, None]).reshape(-1, self.width)

    def learned_positions(self, tables: str) -> Floats:
        slots = self.config.max_position_embeddings
        return self.weights.host_table(f"{tables}.position_embeddings", slots, self.width)

    def layer(self, index: int) -> Layer:
        config, width, prefix = self.config, self.width, f"{self.base}encoder.layer.{index}"
        widths, activation = (width, config.intermediate_size, width), find_activation(config.hidden_act)
        attention, norm = self.attention(f"{prefix}.attention")
        return PostNormLayer(
            attention_norm=unchanged,
            attention=attention,
            rope=None,
            mlp_norm=norm,
            mlp=PlainMlp(self.weights, prefix, ("intermediate.dense", "output.dense"), widths, activation),
            output_norm=self.norm(f"{prefix}.output.LayerNorm"),
        )

    def attention(self, prefix: str) -> tuple[SelfAttention, LayerNorm]:
        """With the norm that follows it."""
        attention = SelfAttention(
            spec=bidirectional(self.width, self.config.num_attention_heads),
            qkv=self.square(f"{prefix}.self", "query", "key", "value"),
            output=self.square(f"{prefix}.output", "dense"),
        )
        return attention, self.norm(f"{prefix}.output.LayerNorm")

    def classifier(self) -> RowWise:
        """From the first token's row to one logit."""
        config, base = self.config, self.base
        if config.model_type not in ("bert", *ROBERTAS):
            raise CheckpointError(f"a classifier is not supported for {config.model_type}")
        if config.num_labels != 1:
            raise CheckpointError(f"its classifier has {config.num_labels} labels, but a reranker has one")
        if config.model_type in ROBERTAS:
            hidden, output = f"{base}classifier", f"{base}classifier.out_proj"
            self.weights.skip(f"{base}pooler.*")
        else:
            hidden, output = f"{base}pooler", f"{base}classifier"
        logit = Linear(
            self.weights.matrix({output: 1}, self.width), self.weights.vector({f"{output}.bias": 1})
        )
        return Chain([self.square(hidden, "dense"), _tanh, logit])

    def square(self, prefix: str, *names: str) -> Linear:
        return Linear.load(self.weights, prefix, dict.fromkeys(names, self.width), self.width, bias=True)

    def norm(self, module: str) -> LayerNorm:
        return LayerNorm.load(self.weights, module, self.width, self.config.layer_norm_eps)


def _tanh(ops: Ops, x: Rows) -> Rows:
    """tanh(x) is sigmoid(2x) - sigmoid(-2x)."""
    rising, falling = (ops.activate(ops.scale(x, factor), "sigmoid") for factor in (2, -2))
    return ops.add(rising, ops.scale(falling, -1))


def base_of(model_type: str) -> str:
    return "roberta." if model_type in ROBERTAS else f"{model_type}."


def naming_of(model_type: str) -> Naming:
    return Naming(
        base=base_of(model_type),
        table="word_embeddings",
        replaced={".gamma": ".weight", ".beta": ".bias"},
        # The heads of pretraining, and buffers that old checkpoints saved.
        ignored=("cls.*", "lm_head.*", "embeddings.position_ids", "embeddings.token_type_ids"),
        exact=(
            *("embeddings.position_embeddings", "embeddings.token_type_embeddings"),
            *("encoder.relative_attention_bias", "pooler.*", "classifier*"),
        ),
    )


FAMILIES = {kind: Family(Bert.load, naming=naming_of(kind), generates=False) for kind in ("bert", *ROBERTAS)}


class BertGguf(Architecture):
    """The RoBERTas are converted to this too, less the positions that they skip."""

    name = model_type = "bert"
    modules: ClassVar = {
        "token_embd": "embeddings.word_embeddings",
        "position_embd": "embeddings.position_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
        "cls": "pooler.dense",  # RoBERTa's classifier, which computes what BERT's does with its pooler
        "cls.output": "classifier",
    }
    layer_modules: ClassVar = {
        **{f"attn_{part[0]}": f"attention.self.{part}" for part in ("query", "key", "value")},
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    }
    layer_prefix = "encoder.layer"

    def settings(self) -> Settings:
        self.keys.require("attention.causal", False)
        settings = {
            "model_type": self.model_type,
            "vocab_size": self.stored["token_embd.weight"].shape[0],
            "hidden_size": self.width,
            "intermediate_size": self.inner(),
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.context,
            "type_vocab_size": self._token_types,
            "eos_token_id": None,
            "layer_norm_eps": self.keys.get("attention.layer_norm_epsilon"),
        }
        if "cls.output.weight" in self.stored:
            settings |= {"architectures": ["BertForSequenceClassification"], "num_labels": 1}
        return settings

    def restore(self, module: str, tensor: StoredTensor) -> StoredTensor:
        if module == "token_types":
            return reshaped(tensor, self._token_types, self.width)
        return reshaped(tensor, 1, self.width) if tensor.name == "cls.output.weight" else tensor

    @property
    def _token_types(self) -> int:
        types = self.stored.get("token_types.weight")
        return types.shape[0] if types and len(types.shape) == 2 else 1
