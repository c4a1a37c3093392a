"""Writes four layers of a large model, in its real widths and usual types, with random weights, to race on.

python benchmarks/random_gguf.py qwen3moe|gpt-oss|qwen35 VOCABULARY.gguf OUT.gguf

The tokenizer comes from another GGUF file. A small one keeps the head's share of the work realistic.
"""

import argparse
from typing import Any

import gguf
import numpy as np

LAYERS = 4
RANDOM = np.random.default_rng(0)
Tensors = dict[str, tuple[Any, ...]]  # a type or a constant, then the shape


def attention(width: int, queries: int, attended: int, keys: int, kind: str, values: str) -> Tensors:
    return {
        "attn_q.weight": (kind, queries, width),
        "attn_k.weight": (kind, keys, width),
        "attn_v.weight": (values, keys, width),
        "attn_output.weight": (kind, width, attended),
    }


def norms(width: int, *names: str) -> Tensors:
    return {f"{name}_norm.weight": (1.0, width) for name in names}


def mlp(suffix: str, stack: tuple[int, ...], width: int, inner: int, kind: str, down: str) -> Tensors:
    inputs = {f"ffn_{name}{suffix}.weight": (kind, *stack, inner, width) for name in ("gate", "up")}
    return inputs | {f"ffn_down{suffix}.weight": (down, *stack, width, inner)}


def wider(layer: int) -> str:
    """Q4_K_M keeps half of the values' and down projections at 6 bits."""
    return "Q6_K" if layer % 2 else "Q4_K"


def qwen3moe(layer: int) -> Tensors:
    """Qwen3-30B-A3B, as Q4_K_M."""
    tensors = attention(2048, 4096, 4096, 512, "Q4_K", wider(layer)) | {
        "ffn_gate_inp.weight": ("F32", 128, 2048)
    }
    tensors |= norms(2048, "attn", "ffn") | norms(128, "attn_q", "attn_k")
    return tensors | mlp("_exps", (128,), 2048, 768, "Q4_K", wider(layer))


def gpt_oss(layer: int) -> Tensors:
    """gpt-oss-20b, with MXFP4 experts and the rest as Q8_0."""
    tensors = attention(2880, 4096, 4096, 512, "Q8_0", "Q8_0") | {"ffn_gate_inp.weight": ("F32", 32, 2880)}
    tensors |= mlp("_exps", (32,), 2880, 2880, "MXFP4", "MXFP4")
    biases = {name.replace("weight", "bias"): (0.0, *shape[:-1]) for name, (_, *shape) in tensors.items()}
    return tensors | biases | norms(2880, "attn", "post_attention") | {"attn_sinks.weight": (0.0, 64)}


def qwen35(layer: int) -> Tensors:
    """Qwen3.5-4B, as Q4_K_M."""
    tensors = norms(2560, "attn", "post_attention") | mlp("", (), 2560, 9216, "Q4_K", wider(layer))
    if layer % 4 == 3:
        return tensors | attention(2560, 8192, 4096, 1024, "Q4_K", "Q6_K") | norms(256, "attn_q", "attn_k")
    return tensors | {
        "attn_qkv.weight": (wider(layer), 8192, 2560),
        "attn_gate.weight": ("Q4_K", 4096, 2560),
        "ssm_alpha.weight": ("Q4_K", 32, 2560),
        "ssm_beta.weight": ("Q4_K", 32, 2560),
        "ssm_conv1d.weight": ("F32", 8192, 4),
        "ssm_dt.bias": (0.0, 32),
        "ssm_a": (-0.1, 32),
        "ssm_norm.weight": (1.0, 128),
        "ssm_out.weight": ("Q4_K", 2560, 4096),
    }


def sizes(width: int, inner: int, heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    names = ("head_count", "head_count_kv", "key_length", "value_length")
    keys = {f"attention.{n}": x for n, x in zip(names, (heads, kv_heads, head_dim, head_dim), strict=True)}
    keys |= {
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    return keys | {"block_count": LAYERS, "context_length": 32768, "rope.freq_base": 1e6}


def experts(count: int, used: int, inner: int) -> dict[str, Any]:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": inner}


DELTA_NET = {"conv_kernel": 4, "state_size": 128, "group_count": 16, "time_step_rank": 32, "inner_size": 4096}
MODELS = {
    "qwen3moe": (qwen3moe, "Q6_K", sizes(2048, 6144, 32, 4, 128) | experts(128, 8, 768)),
    "gpt-oss": (
        gpt_oss,
        "Q8_0",
        sizes(2880, 2880, 64, 8, 64) | experts(32, 4, 2880) | {"attention.sliding_window": 128},
    ),
    "qwen35": (
        qwen35,
        "Q6_K",
        sizes(2560, 9216, 16, 4, 256)
        | {f"ssm.{name}": value for name, value in DELTA_NET.items()}
        | {
            "full_attention_interval": 4,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
        },
    ),
}


def random_blocks(kind: str, shape: list[int]) -> np.ndarray:
    """Random codes, under scales that give weights of about 0.02 around zero, so that routing is spread."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = RANDOM.integers(0, 256, (*shape[:-1], shape[-1] // weights, size), np.uint8)
    start, scales = {
        "Q8_0": (0, np.float16([3e-4]).tobytes()),
        "MXFP4": (0, bytes([120])),
        "Q4_K": (0, np.float16([5e-4, 7.5 * 5e-4]).tobytes() + bytes([8] * 8 + [0x88] * 4)),
        "Q6_K": (208, np.float16([1.5e-5]).tobytes()),
    }[kind]
    blocks[..., start : start + len(scales)] = list(scales)
    return blocks.reshape(*shape[:-1], -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("architecture", choices=MODELS)
    parser.add_argument("vocabulary")
    parser.add_argument("output")
    args = parser.parse_args()
    layer, head, keys = MODELS[args.architecture]
    writer, donor = gguf.GGUFWriter(args.output, args.architecture), gguf.GGUFReader(args.vocabulary).fields
    for name, value in keys.items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}[type(value)]
        add(f"{args.architecture}.{name}", value)
    for name, field in donor.items():
        if name.startswith("tokenizer."):
            writer.add_key_value(name, field.contents(), *field.types)
    width, vocabulary = keys["embedding_length"], len(donor["tokenizer.ggml.tokens"].data)
    tensors = {f"{name}.weight": (head, vocabulary, width) for name in ("token_embd", "output")}
    tensors |= norms(width, "output")
    tensors |= {f"blk.{index}.{name}": own for index in range(LAYERS) for name, own in layer(index).items()}
    for name, (kind, *shape) in tensors.items():
        if isinstance(kind, float):
            writer.add_tensor(name, np.full(shape, kind, np.float32))
        elif kind == "F32":
            writer.add_tensor(name, RANDOM.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5))
        else:
            writer.add_tensor(name, random_blocks(kind, shape), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
