"""Attention by PyTorch's kernels, a segment at a time. Shapes follow the contexts, so no graph holds it."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from truestep.backends.batch import Records
from truestep.backends.cache import Attention
from truestep.backends.cuda.kernels.attention import Context
from truestep.errors import ConfigError

TILE_QUERIES = 512  # bounds the mask
# Not cuDNN, which plans anew for each length of context.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(
    q: Tensor, context: Context, out: Tensor, spec: Attention, segments: Records, lookahead: Tensor | None
) -> None:
    k, v, blocks, block_size = context.k, context.v, context.blocks, context.block_size
    if spec.softcap:
        raise ConfigError("this model caps its attention scores, which --attention-backend sdpa cannot do")
    for row, rows, position, table in segments.tolist():
        if blocks is None:
            own, near = slice(row, row + rows), None
            if spec.window:
                near = torch.ones(rows, rows, dtype=torch.bool, device=q.device)
                near = near.tril_(spec.window - 1).triu_(1 - spec.window)
            out[own] = _attend(q[own], k[own], v[own], spec, near)
            continue
        window = spec.window or position + rows
        for start in range(0, rows, TILE_QUERIES):
            stop = min(start + TILE_QUERIES, rows)
            own = slice(row + start, row + stop)
            ahead, end = (0, stop) if lookahead is None else (lookahead[own, None], rows)
            keys = torch.arange(max(0, position + start - window + 1), position + end, device=q.device)
            slots = blocks[table + keys // block_size].long() * block_size + keys % block_size
            distance = keys[start - end :][: stop - start, None] - keys
            visible = (distance >= -ahead) & (distance < window) if end - start > 1 else None
            keys, values = k[slots], v[slots]
            if context.scales is not None:
                key_scales, value_scales = context.scales[slots, ..., None].unbind(1)
                keys, values = keys * key_scales, values * value_scales
            out[own] = _attend(q[own], keys, values, spec, visible)


def _attend(q: Tensor, k: Tensor, v: Tensor, spec: Attention, visible: Tensor | None) -> Tensor:
    # As [kv_heads, group, rows, head_dim]: the fused kernel that takes a mask takes no grouped heads.
    queries, keys, values = (
        x.to(q.dtype).reshape(len(x), spec.kv_heads, -1, spec.head_dim).permute(1, 2, 0, 3) for x in (q, k, v)
    )
    keys, values = (x.expand(-1, queries.shape[1], -1, -1) for x in (keys, values))
    with sdpa_kernel(KERNELS):
        mixed = functional.scaled_dot_product_attention(queries, keys, values, visible, scale=spec.scale)
    return mixed.permute(2, 0, 1, 3).flatten(1)
