"""The config and the tensors' shapes of a tiny model of each family.

They are spelled out, because what transformers would save changes with its version.
"""

from dataclasses import dataclass, field

VOCAB, POSITIONS, LAYERS = 333, 2048, 2
# No width is a multiple of 16, so that every kernel meets its tails.
WIDTH, INNER, HEADS, KV_HEADS, HEAD_DIM = 72, 100, 6, 2, 12
EXPERTS, EXPERT_INNER, TOWER_WIDTH, TOWER_INNER = 5, 44, 40, 52
IMAGE, VIDEO, VISION_START, VISION_END = 259, 260, 261, 262  # token ids


@dataclass(frozen=True)
class Model:
    config: dict
    shapes: dict[str, tuple[int, ...]]
    image_processor: dict = field(default_factory=dict)


def under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def numbered(prefix, *items):
    return {
        name: shape for i, item in enumerate(items) for name, shape in under(f"{prefix}.{i}", item).items()
    }


def modules(names, *shape, bias=False):
    """Matrices or norms of one shape. `names` is separated by spaces."""
    parts = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
    return {f"{name}.{part}": parts[part] for name in names.split() for part in parts}


def gated_mlp(width=WIDTH, inner=INNER, bias=False):
    widen = modules("gate_proj up_proj", inner, width, bias=bias)
    return widen | modules("down_proj", width, inner, bias=bias)


def plain_mlp(first, second, width=WIDTH, inner=INNER, outputs=None):
    return modules(first, inner, width, bias=True) | modules(second, outputs or width, inner, bias=True)


def attention(width=WIDTH, heads=HEADS, head_dim=HEAD_DIM, bias=False):
    return (
        modules("self_attn.q_proj", heads * head_dim, width, bias=bias)
        | modules("self_attn.k_proj self_attn.v_proj", KV_HEADS * head_dim, width, bias=bias)
        | modules("self_attn.o_proj", width, heads * head_dim)
    )


def decoder(*layers, base="model", width=WIDTH, tied=False):
    """One layer is repeated."""
    body = modules("embed_tokens", VOCAB, width) | modules("norm", width)
    body |= numbered("layers", *(layers * LAYERS)[:LAYERS])
    return under(base, body) | ({} if tied else modules("lm_head", VOCAB, width))


def rope(kind="default", theta=10000.0, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **parameters}}


BASICS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BASICS |= {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
BASICS |= {"num_attention_heads": HEADS, "max_position_embeddings": POSITIONS, "tie_word_embeddings": False}
TEXT = BASICS | {"num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM} | rope()
TEXT |= {"rms_norm_eps": 1e-5, "hidden_act": "silu"}
WINDOW = {"sliding_window": 21}
MIXED_WINDOWS = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
TIED = {"tie_word_embeddings": True}

NORMS = modules("input_layernorm post_attention_layernorm", WIDTH)
HEAD_NORMS = modules("self_attn.q_norm self_attn.k_norm", HEAD_DIM)
MLP = under("mlp", gated_mlp())
LLAMA_LAYER = NORMS | attention() | MLP
QWEN2_LAYER = NORMS | attention(bias=True) | MLP
QWEN3_LAYER = LLAMA_LAYER | HEAD_NORMS


def llama(width=WIDTH, inner=INNER, heads=HEADS, head_dim=HEAD_DIM, **config):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads}
    layer = modules("input_layernorm post_attention_layernorm", width) | attention(width, heads, head_dim)
    return Model(
        TEXT | sizes | {"model_type": "llama", "head_dim": head_dim} | config,
        decoder(layer | under("mlp", gated_mlp(width, inner)), width=width),
    )


def mixtral():
    expert = modules("w1 w3", INNER, WIDTH) | modules("w2", WIDTH, INNER)
    mixture = modules("gate", EXPERTS, WIDTH) | numbered("experts", *[expert] * EXPERTS)
    config = TEXT | WINDOW | {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
    return Model(config, decoder(NORMS | attention() | under("block_sparse_moe", mixture)))


QWEN_EXPERTS = {"num_experts": EXPERTS, "num_experts_per_tok": 3, "moe_intermediate_size": EXPERT_INNER}


def qwen3_moe(base="model"):
    experts = numbered("mlp.experts", *[gated_mlp(inner=EXPERT_INNER)] * EXPERTS)
    sparse = NORMS | attention() | HEAD_NORMS | modules("mlp.gate", EXPERTS, WIDTH) | experts
    config = TEXT | QWEN_EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [1]}
    return Model(config, decoder(sparse, QWEN3_LAYER, base=base))


def qwen3_5(sparse, base="model"):
    config = TEXT | {"layer_types": ["linear_attention", "full_attention"], "linear_conv_kernel_dim": 4}
    config |= {"linear_num_key_heads": 2, "linear_key_head_dim": 20}
    config |= {"linear_num_value_heads": 6, "linear_value_head_dim": 14}
    config |= rope(theta=100.0, mrope_section=[1, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.5)
    keys, values, mlp = 2 * 20, 6 * 14, MLP
    if sparse:
        config |= QWEN_EXPERTS | {"shared_expert_intermediate_size": INNER}
        mlp = modules("mlp.gate", EXPERTS, WIDTH) | modules("mlp.shared_expert_gate", 1, WIDTH)
        mlp |= under("mlp.shared_expert", gated_mlp())
        mlp["mlp.experts.gate_up_proj"] = (EXPERTS, 2 * EXPERT_INNER, WIDTH)
        mlp["mlp.experts.down_proj"] = (EXPERTS, WIDTH, EXPERT_INNER)
    net = modules("in_proj_qkv", 2 * keys + values, WIDTH) | modules("conv1d", 2 * keys + values, 1, 4)
    net |= modules("in_proj_z", values, WIDTH) | modules("in_proj_a in_proj_b", 6, WIDTH)
    net |= modules("norm", 14) | modules("out_proj", WIDTH, values) | {"A_log": (6,), "dt_bias": (6,)}
    gated = attention() | HEAD_NORMS | modules("self_attn.q_proj", 2 * HEADS * HEAD_DIM, WIDTH)
    return Model(config, decoder(NORMS | under("linear_attn", net) | mlp, NORMS | gated | mlp, base=base))


def qwen3_next():
    model = qwen3_5(sparse=True)
    shapes = {name: shape for name, shape in model.shapes.items() if ".in_proj_" not in name}
    net = modules("in_proj_qkvz", 2 * (2 * 20 + 6 * 14), WIDTH) | modules("in_proj_ba", 12, WIDTH)
    config = model.config | rope(theta=100.0, partial_rotary_factor=0.5) | {"norm_topk_prob": False}
    return Model(config, shapes | under("model.layers.0.linear_attn", net))


OLMO_LAYER = attention() | MLP | modules("post_attention_layernorm post_feedforward_layernorm", WIDTH)
WIDE_NORMS = modules("self_attn.q_norm", HEADS * HEAD_DIM) | modules("self_attn.k_norm", KV_HEADS * HEAD_DIM)
GRANITE = {"embedding_multiplier": 6.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6}
MINISTRAL3 = TEXT | rope("yarn", factor=32.0, original_max_position_embeddings=64, llama_4_scaling_beta=0.3)
GEMMA = TEXT | TIED | {"hidden_act": "gelu_pytorch_tanh", "hidden_activation": "gelu_pytorch_tanh"}
GEMMA2 = GEMMA | MIXED_WINDOWS | {"query_pre_attn_scalar": 20}
GEMMA2_LAYER = LLAMA_LAYER | modules("pre_feedforward_layernorm post_feedforward_layernorm", WIDTH)
ROPE_BY_TYPE = {
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    }
}
GEMMA3 = GEMMA2 | ROPE_BY_TYPE


def phi():
    layer = modules("input_layernorm", WIDTH, bias=True) | plain_mlp("mlp.fc1", "mlp.fc2")
    layer |= modules("self_attn.q_proj self_attn.dense", WIDTH, WIDTH, bias=True)
    layer |= modules("self_attn.k_proj self_attn.v_proj", KV_HEADS * HEAD_DIM, WIDTH, bias=True)
    shapes = modules("model.embed_tokens", VOCAB, WIDTH) | numbered("model.layers", *[layer] * LAYERS)
    shapes |= modules("model.final_layernorm", WIDTH, bias=True) | modules("lm_head", VOCAB, WIDTH, bias=True)
    config = BASICS | {"num_key_value_heads": KV_HEADS, "hidden_act": "gelu_new", "layer_norm_eps": 1e-5}
    return Model(config | rope(partial_rotary_factor=0.5), shapes)


def phi3():
    layer = NORMS | modules("self_attn.qkv_proj", (HEADS + 2 * KV_HEADS) * HEAD_DIM, WIDTH)
    layer |= modules("self_attn.o_proj", WIDTH, WIDTH)
    layer |= modules("mlp.gate_up_proj", 2 * INNER, WIDTH) | modules("mlp.down_proj", WIDTH, INNER)
    divisors = {"short_factor": [1.0, 1.2, 1.5], "long_factor": [1.1, 3.0, 7.0], "factor": 32.0}
    config = TEXT | WINDOW | rope("longrope", partial_rotary_factor=0.5, **divisors)
    return Model(config | {"original_max_position_embeddings": 64}, decoder(layer))


def gpt2():
    layer = modules("ln_1 ln_2", WIDTH, bias=True)
    for name, (inputs, outputs) in {
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "mlp.c_fc": (WIDTH, INNER),
        "mlp.c_proj": (INNER, WIDTH),
    }.items():
        layer |= {f"{name}.weight": (inputs, outputs), f"{name}.bias": (outputs,)}
    shapes = modules("wte", VOCAB, WIDTH) | modules("wpe", POSITIONS, WIDTH)
    shapes |= numbered("h", *[layer] * LAYERS) | modules("ln_f", WIDTH, bias=True)
    config = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "n_positions": POSITIONS}
    config |= {"n_embd": WIDTH, "n_inner": INNER, "n_layer": LAYERS, "n_head": HEADS}
    config |= {"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
    return Model(config | TIED, under("transformer", shapes))


def encoder(base, activation, token_types):
    layer = under("attention.self", modules("query key value", WIDTH, WIDTH, bias=True))
    layer |= modules("attention.output.dense", WIDTH, WIDTH, bias=True)
    layer |= modules("attention.output.LayerNorm output.LayerNorm", WIDTH, bias=True)
    layer |= plain_mlp("intermediate.dense", "output.dense")
    tables = modules("word_embeddings", VOCAB, WIDTH) | modules("position_embeddings", POSITIONS, WIDTH)
    tables |= modules("token_type_embeddings", token_types, WIDTH) | modules("LayerNorm", WIDTH, bias=True)
    shapes = under("embeddings", tables) | numbered("encoder.layer", *[layer] * LAYERS)
    config = BASICS | {"hidden_act": activation, "layer_norm_eps": 1e-12, "type_vocab_size": token_types}
    return Model(config, under(base, shapes))


def nomic_bert():
    layer = modules("attn.Wqkv", 3 * WIDTH, WIDTH) | modules("attn.out_proj", WIDTH, WIDTH)
    layer |= modules("mlp.fc11 mlp.fc12", INNER, WIDTH) | modules("mlp.fc2", WIDTH, INNER)
    layer |= modules("norm1 norm2", WIDTH, bias=True)
    tables = modules("word_embeddings", VOCAB, WIDTH) | modules("token_type_embeddings", 2, WIDTH)
    shapes = under("embeddings", tables) | modules("emb_ln", WIDTH, bias=True)
    config = BASICS | {"hidden_act": "silu", "layer_norm_eps": 1e-12, "type_vocab_size": 2} | rope()
    return Model(config, shapes | numbered("encoder.layers", *[layer] * LAYERS))


def mpnet():
    layer = under("attention.attn", modules("q k v o", WIDTH, WIDTH, bias=True))
    layer |= modules("attention.LayerNorm output.LayerNorm", WIDTH, bias=True)
    layer |= plain_mlp("intermediate.dense", "output.dense")
    tables = modules("word_embeddings", VOCAB, WIDTH) | modules("position_embeddings", POSITIONS, WIDTH)
    shapes = under("embeddings", tables | modules("LayerNorm", WIDTH, bias=True))
    shapes |= numbered("encoder.layer", *[layer] * LAYERS) | modules(
        "encoder.relative_attention_bias", 32, HEADS
    )
    return Model(BASICS | {"hidden_act": "gelu", "layer_norm_eps": 1e-5, "pad_token_id": 1}, shapes)


def modernbert():
    layer = (
        modules("attn.Wqkv", 3 * WIDTH, WIDTH) | modules("attn.Wo", WIDTH, WIDTH) | modules("mlp_norm", WIDTH)
    )
    layer |= modules("mlp.Wi", 2 * INNER, WIDTH) | modules("mlp.Wo", WIDTH, INNER)
    shapes = modules("embeddings.tok_embeddings", VOCAB, WIDTH) | modules("embeddings.norm final_norm", WIDTH)
    shapes |= numbered("layers", layer, layer | modules("attn_norm", WIDTH))
    config = {"local_attention": 40, "layer_types": ["full_attention", "sliding_attention"]}
    config |= {"cls_token_id": 1, "sep_token_id": 2}
    return Model(BASICS | ROPE_BY_TYPE | config, under("model", shapes))


def cross_encoder():
    model = encoder("bert", "gelu", token_types=2)
    head = modules("bert.pooler.dense", WIDTH, WIDTH, bias=True) | modules("classifier", 1, WIDTH, bias=True)
    config = {"model_type": "bert", "architectures": ["BertForSequenceClassification"], "num_labels": 1}
    return Model(model.config | config, model.shapes | head)


TOWER = {"hidden_size": TOWER_WIDTH, "intermediate_size": TOWER_INNER}
PIXELS = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28], "rescale_factor": 1 / 255}


def tiled(patch, scale):
    tile, width = 32, TOWER_WIDTH
    vision = TOWER | {"num_hidden_layers": LAYERS, "num_attention_heads": 2, "layer_norm_eps": 1e-6}
    vision |= {"image_size": tile, "patch_size": patch, "hidden_act": "gelu_pytorch_tanh"}
    layer = under("self_attn", modules("q_proj k_proj v_proj out_proj", width, width, bias=True))
    layer |= modules("layer_norm1 layer_norm2", width, bias=True)
    layer |= plain_mlp("mlp.fc1", "mlp.fc2", width, TOWER_INNER)
    tower = modules("embeddings.patch_embedding", width, 3, patch, patch, bias=True)
    tower |= modules("embeddings.position_embedding", (tile // patch) ** 2, width)
    tower |= numbered("encoder.layers", *[layer] * LAYERS) | modules("post_layernorm", width, bias=True)
    shapes = under("model.vision_model", tower) | decoder(LLAMA_LAYER, base="model.text_model")
    shapes |= modules("model.connector.modality_projection.proj", WIDTH, width * scale**2)
    config = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": vision, "scale_factor": scale}
    config |= {"image_token_id": IMAGE, "pad_token_id": 0, "tie_word_embeddings": False}
    sizes = {"size": {"longest_edge": 2 * tile}, "max_image_size": {"longest_edge": tile}}
    return Model(config, shapes, PIXELS | sizes | {"resample": 1})


def gridded(text, vision, tower):
    vision = TOWER | vision | {"depth": LAYERS, "num_heads": 2, "out_hidden_size": WIDTH}
    vision |= {"patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2}
    config = {"text_config": text.config, "vision_config": vision, "tie_word_embeddings": False}
    config |= {"image_token_id": IMAGE, "video_token_id": VIDEO}
    config |= {"vision_start_token_id": VISION_START, "vision_end_token_id": VISION_END}
    processor = {"size": {"shortest_edge": 16 * 16, "longest_edge": 80 * 80}, "resample": 3}
    processor |= {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2}
    return Model(config, text.shapes | under("model.visual", tower), PIXELS | processor)


LANGUAGE = "model.language_model"
MERGED = 4 * TOWER_WIDTH
FUSED_ATTENTION = modules("attn.qkv", 3 * TOWER_WIDTH, TOWER_WIDTH, bias=True)
FUSED_ATTENTION |= modules("attn.proj", TOWER_WIDTH, TOWER_WIDTH, bias=True)


def qwen2_vl():
    width = TOWER_WIDTH
    block = FUSED_ATTENTION | modules("norm1 norm2", width, bias=True)
    block |= plain_mlp("mlp.fc1", "mlp.fc2", width, 2 * width)
    tower = modules("patch_embed.proj", width, 3, 2, 4, 4) | numbered("blocks", *[block] * LAYERS)
    tower |= modules("merger.ln_q", width, bias=True)
    tower |= plain_mlp("merger.mlp.0", "merger.mlp.2", MERGED, MERGED, WIDTH)
    text = Model(TEXT | rope(theta=100.0, mrope_section=[1, 2, 3]), decoder(QWEN2_LAYER, base=LANGUAGE))
    return gridded(text, {"embed_dim": width, "mlp_ratio": 2, "hidden_size": WIDTH}, tower)


def qwen2_5_vl():
    width = TOWER_WIDTH
    block = FUSED_ATTENTION | modules("norm1 norm2", width)
    block |= under("mlp", gated_mlp(width, TOWER_INNER, bias=True))
    tower = modules("patch_embed.proj", width, 3, 2, 4, 4) | numbered("blocks", *[block] * LAYERS)
    tower |= modules("merger.ln_q", width) | plain_mlp("merger.mlp.0", "merger.mlp.2", MERGED, MERGED, WIDTH)
    text = Model(TEXT | rope(theta=100.0, mrope_section=[1, 2, 3]), decoder(QWEN2_LAYER, base=LANGUAGE))
    return gridded(text, {"window_size": 24, "fullatt_block_indexes": [1], "hidden_act": "silu"}, tower)


def qwen3_vl(text, deepstack):
    width, names = TOWER_WIDTH, ("linear_fc1", "linear_fc2")
    block = FUSED_ATTENTION | modules("norm1 norm2", width, bias=True)
    block |= under("mlp", plain_mlp(*names, width, TOWER_INNER))
    merger = plain_mlp(*names, MERGED, MERGED, WIDTH)
    tower = modules("patch_embed.proj", width, 3, 2, 4, 4, bias=True) | modules("pos_embed", 49, width)
    tower |= numbered("blocks", *[block] * LAYERS) | under(
        "merger", merger | modules("norm", width, bias=True)
    )
    vision = {"num_position_embeddings": 49, "hidden_act": "gelu_pytorch_tanh"}
    if deepstack:
        vision["deepstack_visual_indexes"] = [0]
        tower |= numbered("deepstack_merger_list", merger | modules("norm", MERGED, bias=True))
    return gridded(text, vision, tower)


_QWEN3_VL_TEXT = Model(
    TEXT | rope(theta=100.0, mrope_section=[3, 2, 1], mrope_interleaved=True),
    decoder(QWEN3_LAYER, base=LANGUAGE),
)
_QWEN3_VL_MOE_TEXT = Model(
    _QWEN3_VL_TEXT.config | QWEN_EXPERTS | {"mlp_only_layers": [1]}, qwen3_moe(LANGUAGE).shapes
)
_GEMMA3_SHAPES = decoder(GEMMA2_LAYER | HEAD_NORMS, tied=True)
_SOFT_CAPS = {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}
_DECODERS = {
    "llama": llama(),
    "mistral": Model(TEXT | WINDOW, decoder(LLAMA_LAYER)),
    "ministral": Model(TEXT | MIXED_WINDOWS, decoder(LLAMA_LAYER)),
    "mixtral": mixtral(),
    "qwen2": Model(TEXT | TIED, decoder(QWEN2_LAYER, tied=True)),
    "qwen3": Model(TEXT, decoder(QWEN3_LAYER)),
    "qwen3_moe": qwen3_moe(),
    "qwen3_5_text": qwen3_5(sparse=False),
    "qwen3_5_moe_text": qwen3_5(sparse=True),
    "gemma": Model(GEMMA, decoder(LLAMA_LAYER, tied=True)),
    "gemma2": Model(GEMMA2 | _SOFT_CAPS, decoder(GEMMA2_LAYER, tied=True)),
    "gemma3_text": Model(GEMMA3, _GEMMA3_SHAPES),
    "gemma3": Model({"text_config": GEMMA3} | TIED, under("language_model", _GEMMA3_SHAPES)),
    "phi": phi(),
    "phi3": phi3(),
    "gpt2": gpt2(),
    "smollm3": Model(TEXT | {"no_rope_layers": [1, 0]}, decoder(LLAMA_LAYER)),
    "olmo2": Model(TEXT, decoder(OLMO_LAYER | WIDE_NORMS)),
    "olmo3": Model(TEXT | MIXED_WINDOWS | ROPE_BY_TYPE, decoder(OLMO_LAYER | WIDE_NORMS)),
    "granite": Model(TEXT | GRANITE | {"logits_scaling": 1.5}, decoder(LLAMA_LAYER)),
    "ministral3": Model(MINISTRAL3, decoder(LLAMA_LAYER)),
    "mistral3": Model(
        {"text_config": MINISTRAL3 | {"model_type": "ministral3"}} | TIED,
        under("language_model", decoder(LLAMA_LAYER, tied=True)),
    ),
    "qwen3_next": qwen3_next(),
    "qwen2_vl": qwen2_vl(),
    "qwen3_vl_moe": qwen3_vl(_QWEN3_VL_MOE_TEXT, deepstack=True),
    "idefics3": tiled(patch=4, scale=2),
    "smolvlm": tiled(patch=5, scale=3),
    "qwen2_5_vl": qwen2_5_vl(),
    "qwen3_vl": qwen3_vl(_QWEN3_VL_TEXT, deepstack=True),
    "qwen3_5": qwen3_vl(qwen3_5(sparse=False, base=LANGUAGE), deepstack=False),
    "qwen3_5_moe": qwen3_vl(qwen3_5(sparse=True, base=LANGUAGE), deepstack=False),
}
_ENCODERS = {
    "bert": encoder("bert", "gelu", token_types=2),
    "nomic_bert": nomic_bert(),
    "mpnet": mpnet(),
    "modernbert": modernbert(),
    "roberta": encoder("roberta", "relu", token_types=1),
    "xlm-roberta": encoder("roberta", "gelu", token_types=1),
}
DECODERS, ENCODERS = (
    {name: Model(m.config | {"model_type": name}, m.shapes, m.image_processor) for name, m in group.items()}
    for group in (_DECODERS, _ENCODERS)
)
BIDIRECTIONAL_GEMMA = Model(
    DECODERS["gemma3_text"].config | {"use_bidirectional_attention": True}, _GEMMA3_SHAPES
)
