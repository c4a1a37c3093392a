"""MPNet: RoBERTa without token types, and with a learned bias on attention by the distance between tokens."""

from functools import cached_property

import numpy as np

from truestep.backends.protocol import Vector
from truestep.models.bert import Bert
from truestep.models.blocks import LayerNorm, SelfAttention, bidirectional
from truestep.models.checks import require_neutral
from truestep.scores import Floats

# The least distance in each bucket: one each up to 8, then steps of √2. Later keys have buckets of their own.
BUCKET_STARTS = (*range(9), 12, 16, 23, 32, 46, 64, 91)


class MpNet(Bert):
    def positions(self, tables: str) -> Floats:
        require_neutral(self.config, {"pad_token_id": 1})  # transformers counts on from 1 regardless
        return self.learned_positions(tables)

    def attention(self, prefix: str) -> tuple[SelfAttention, LayerNorm]:
        attention = SelfAttention(
            spec=bidirectional(self.width, self.config.num_attention_heads),
            qkv=self.square(f"{prefix}.attn", "q", "k", "v"),
            output=self.square(f"{prefix}.attn", "o"),
            distance_bias=self._distance_bias,
        )
        return attention, self.norm(f"{prefix}.LayerNorm")

    @cached_property
    def _distance_bias(self) -> Vector:
        """All layers share it."""
        config, module = self.config, f"{self.base}encoder.relative_attention_bias"
        table = self.weights.host_table(module, 2 * len(BUCKET_STARTS), config.num_attention_heads)
        distances = np.arange(-config.max_position_embeddings, config.max_position_embeddings + 1)
        buckets = np.digitize(np.abs(distances), BUCKET_STARTS) - 1 + len(BUCKET_STARTS) * (distances > 0)
        return self.weights.computed_vector(module, table[buckets].T.ravel())
