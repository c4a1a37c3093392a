"""Writes the golden cases' checkpoints: safetensors, adapters, GPTQ, AWQ and GGUF."""

import json
import math

import gguf
import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.golden.families import KV_HEADS, LAYERS, POSITIONS, VOCAB
from tests.golden.inputs import floats, integers, permutation, words

TOKENS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())),
    *(
        "<image>",
        "<video>",
        "<|vision_start|>",
        "<|vision_end|>",
        "<fake_token_around_image>",
        "<global-img>",
    ),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>"
)

MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}

# For each block format, its float16 factors by their place in a block. They make weights of about 0.07.
GGUF_FACTORS = {
    "Q8_0": {0: 1e-3},
    "Q4_0": {0: 1.5e-2},
    "Q4_1": {0: 1.5e-2, 2: -0.11},
    "Q5_0": {0: 8e-3},
    "Q5_1": {0: 8e-3, 2: -0.12},
    "Q2_K": {80: 5e-3, 82: 7.5e-3},
    "Q3_K": {108: 1.6e-3},
    "Q4_K": {0: 2.5e-4, 2: 1.9e-3},
    "Q5_K": {0: 1.2e-4, 2: 1.9e-3},
    "Q6_K": {208: 5e-5},
    "IQ4_NL": {0: 1e-3},
    "IQ4_XS": {0: 5e-5},
    **{name: {0: 1e-3} for name in ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")},
    "IQ1_S": {0: 1e-2},
    "IQ1_M": {54: 1e-2},
    "TQ1_0": {52: 0.08},
    "TQ2_0": {64: 0.06},
    "NVFP4": {},
    "MXFP4": {},  # its factor is a power of two
}


def weights(name, shape):
    """Large enough, norms and biases too, that every op shows in the scores."""
    if len(shape) > 1:
        inputs = shape[-1] if ".experts." in name else math.prod(shape[1:])
        return floats(name, *shape, deviation=1.2 / math.sqrt(inputs))
    # A delta net decays slowly, so that its state remembers.
    mean = -3 if name.endswith("A_log") else 0 if name.endswith("bias") else 1
    return floats(name, *shape, deviation=0.3) + np.float32(mean)


def save_model(folder, model, dtype=bfloat16):
    tensors = {name: weights(name, shape).astype(dtype) for name, shape in model.shapes.items()}
    _save(folder, model.config, tensors)
    if model.image_processor:
        _write_json(folder / "preprocessor_config.json", model.image_processor)
    return folder


def save_pooling(folder, modes, include_prompt=True):
    """Makes a model into one of sentence-transformers, which normalises."""
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": modules[kind]} for kind in modules]
    _write_json(folder / "modules.json", listed)
    _write_json(folder / "1_Pooling/config.json", {"pooling_mode": modes, "include_prompt": include_prompt})
    _write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "Find: "}})
    return folder


def save_adapter(folder, model, **config):
    """LoRA on every linear layer but the head, routers and experts."""
    rank, tensors, targets = 3, {}, []
    left_out = ("embed", "wte", "wpe", "lm_head", "experts", "gate.weight", "kv_b_proj", "attention_bias")
    left_out += ("mm_input_projection_weight",)  # which is no module
    for name, shape in model.shapes.items():
        if len(shape) == 2 and not any(part in name for part in left_out):
            targets.append(module := name.removesuffix(".weight"))
            outputs, inputs = shape[::-1] if model.config["model_type"] == "gpt2" else shape
            for half, size in (("lora_A", (rank, inputs)), ("lora_B", (outputs, rank))):
                key = f"base_model.model.{module}.{half}.weight"
                tensors[key] = floats(key, *size, deviation=0.4 / math.sqrt(size[1]))
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 7, "target_modules": targets}
    _write_json(folder / "adapter_config.json", settings | config)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def save_packed(folder, model, **config):
    """GPTQ or AWQ, by the fields of a quantization_config."""
    bits, tensors = config["bits"], {}
    for name, shape in model.shapes.items():
        module, per_word = name.removesuffix(".weight"), 32 // bits
        if not module.endswith("_proj"):
            tensors[name] = weights(name, shape).astype(np.float16)
            continue
        outputs, inputs = shape
        group = inputs if config["group_size"] == -1 else config["group_size"]
        is_awq, groups = config["quant_method"] == "awq", -(-inputs // group)
        packed = (inputs, outputs // per_word) if is_awq else (inputs // per_word, outputs)
        # Zero points lie at the middle code, or up to three above. The first GPTQ format stores one less.
        ones = 0x11111111 if bits == 4 else 0x01010101
        middle = (1 << bits - 1) - (not is_awq and config.get("checkpoint_format") != "gptq_v2")
        spread = words(f"{module} zeros", np.uint32, groups, outputs // per_word) & np.uint32(3 * ones)
        zeros = np.uint32(middle * ones) + spread * np.uint32(not config.get("sym"))
        parts = {
            "qweight": words(f"{module} codes", np.int32, *packed),
            "qzeros": zeros.view(np.int32),
            "scales": _factors(f"{module} scales", 0.2 / 2**bits, groups, outputs),
        }
        if config.get("desc_act"):
            parts["g_idx"] = permutation(f"{module} order", inputs) // np.int32(group)
        tensors |= {f"{module}.{part}": values for part, values in parts.items()}
    _save(folder, model.config | {"quantization_config": config}, tensors)
    return folder


def save_scaled(folder, model, form):
    """FP8 in blocks of 128, or NVFP4, as ModelOpt names it."""
    tensors = {}
    for name, shape in model.shapes.items():
        if not name.endswith("_proj.weight"):
            tensors[name] = weights(name, shape).astype(bfloat16)
            continue
        outputs, inputs = shape
        if form == "fp8":
            tensors[name] = (words(name, np.uint8, *shape) & np.uint8(0xF7)).view(float8_e4m3fn)  # no NaN
            tensors[f"{name}_scale_inv"] = _factors(f"{name} scales", 1e-3, outputs // 128, inputs // 128)
        else:
            tensors[name] = words(name, np.uint8, outputs, inputs // 2)
            scales = words(f"{name} scales", np.uint8, outputs, inputs // 16) & np.uint8(0x3F)
            tensors[f"{name}_scale"] = scales.view(float8_e4m3fn)
            tensors[f"{name}_scale_2"] = _factors(f"{name} factor", 0.04, 1)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]} if form == "fp8" else MODELOPT
    _save(folder, model.config | {"quantization_config": config}, tensors)
    return folder


def save_gguf(folder, model, type_name, **type_by_module):
    """A Llama whose matrices have this type. Quantised ones are random bytes, but for their factors."""
    config, path = model.config, folder / "model.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in {
        "llama.context_length": POSITIONS,
        "llama.embedding_length": config["hidden_size"],
        "llama.block_count": LAYERS,
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": KV_HEADS,
        "llama.attention.key_length": config["head_dim"],
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": 10000.0,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*TOKENS, "ab", *(f"<{id}>" for id in range(len(TOKENS) + 1, VOCAB))],
        "tokenizer.ggml.merges": ["a b"],
    }.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, LAYERS)
    for name, shape in model.shapes.items():
        stored_as = names.get_name(name, (".weight",))
        own_type = type_by_module.get(stored_as.split(".")[-2], type_name) if len(shape) > 1 else "F32"
        kind = gguf.GGMLQuantizationType[own_type]
        writer.add_tensor(stored_as, _gguf_bytes(name, shape, kind), raw_dtype=kind)
    writer.add_tensor(
        "rope_freqs.weight", _factors("rope_freqs", 2, config["head_dim"] // 2).astype(np.float32)
    )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _gguf_bytes(name, shape, kind):
    if dtype := {"F32": np.float32, "F16": np.float16, "BF16": bfloat16}.get(kind.name):
        return weights(name, shape).astype(dtype).view(np.uint8)
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = words(name, np.uint8, math.prod(shape) // block_weights, block_bytes)
    for at, size in GGUF_FACTORS.get(kind.name, {}).items():
        blocks[:, at : at + 2] = _factors(f"{name} {at}", size, len(blocks), 1).view(np.uint8)
    if kind.name == "MXFP4":
        blocks[:, 0] = 120 + integers(f"{name} exponents", 3, len(blocks))
    if kind.name == "NVFP4":
        blocks[:, :4] %= 24
    return blocks.reshape(shape[0], -1)


def _factors(name, size, *shape):
    return ((floats(name, *shape, deviation=0.1) + np.float32(1)) * np.float32(size)).astype(np.float16)


def _save(folder, config, tensors):
    _write_json(folder / "config.json", config)
    save_file(tensors, folder / "model.safetensors")
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(TOKENS)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens([token for token in TOKENS if len(token) > 1])
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = dict.fromkeys(("pad_token", "unk_token", "bos_token"), TOKENS[0]) | {"eos_token": TOKENS[2]}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    _write_json(folder / "tokenizer_config.json", settings | roles)


def _write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
