"""Checkpoints of a real size whose weights are a hole in the file, and so take no disk."""

import json
import math

from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = 300
LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}


def tensor_shapes(config):
    width, head_dim = config["hidden_size"], config["head_dim"]
    queries, keys = (config[name] * head_dim for name in ("num_attention_heads", "num_key_value_heads"))
    layer = {"input_layernorm": [width], "post_attention_layernorm": [width]}
    layer |= {"self_attn.q_proj": [queries, width], "self_attn.o_proj": [width, queries]}
    layer |= {"self_attn.k_proj": [keys, width], "self_attn.v_proj": [keys, width]}
    if config["model_type"].startswith("qwen3"):
        layer |= {"self_attn.q_norm": [head_dim], "self_attn.k_norm": [head_dim]}
    mlps, inner = ["mlp"], config["intermediate_size"]
    if experts := config.get("num_experts"):
        mlps, inner = [f"mlp.experts.{index}" for index in range(experts)], config["moe_intermediate_size"]
        layer["mlp.gate"] = [experts, width]
    for mlp in mlps:
        layer |= {f"{mlp}.{name}_proj": [inner, width] for name in ("gate", "up")}
        layer[f"{mlp}.down_proj"] = [width, inner]
    table = [config["vocab_size"], width]
    shapes = {"model.embed_tokens": table, "model.norm": [width], "lm_head": table}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def save_hollow(folder, config, shapes=None, **changes):
    """In bfloat16: a Llama or Qwen3, unless the tensors' shapes are given.

    Its first tokens are the words `t0`, `t1` and so on; `t2` ends a reply.
    """
    config = config | {"eos_token_id": 2, "tie_word_embeddings": False} | changes
    header, end = {}, 0
    for name, shape in (shapes or tensor_shapes(config)).items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    folder.mkdir(exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + end)
    (folder / "config.json").write_text(json.dumps(config))
    words = Tokenizer(models.WordLevel({f"t{token}": token for token in range(WORDS)}, unk_token="t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "t2", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
