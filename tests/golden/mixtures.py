"""More tiny models, as in families.py: the mixtures and hybrids whose layers are of their own kinds."""

from tests.golden.families import (
    EXPERT_INNER,
    EXPERTS,
    GEMMA,
    GEMMA2_LAYER,
    GRANITE,
    HEAD_DIM,
    HEAD_NORMS,
    HEADS,
    INNER,
    LANGUAGE,
    LAYERS,
    MIXED_WINDOWS,
    MLP,
    NORMS,
    TEXT,
    TIED,
    VOCAB,
    WIDE_NORMS,
    WIDTH,
    Model,
    attention,
    decoder,
    gated_mlp,
    modules,
    numbered,
    rope,
    under,
)

ROUTED = 8
SIGMOID = {"n_routed_experts": ROUTED, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
SIGMOID |= {"moe_intermediate_size": EXPERT_INNER, "routed_scaling_factor": 2.5, "n_shared_experts": 1}
SIGMOID_GATE = modules("gate", ROUTED, WIDTH) | {"gate.e_score_correction_bias": (ROUTED,)}
SIGMOID_MLP = under(
    "mlp",
    SIGMOID_GATE
    | numbered("experts", *[gated_mlp(inner=EXPERT_INNER)] * ROUTED)
    | under("shared_experts", gated_mlp(inner=EXPERT_INNER)),
)


def glm4_moe():
    layer = NORMS | attention(bias=True) | HEAD_NORMS
    config = TEXT | SIGMOID | rope(partial_rotary_factor=0.5) | {"attention_bias": True, "use_qk_norm": True}
    return Model(config | {"first_k_dense_replace": 1}, decoder(layer | MLP, layer | SIGMOID_MLP))


def latent(**config):
    config |= {"q_lora_rank": 28, "kv_lora_rank": 20, "qk_rope_head_dim": HEAD_DIM, "qk_nope_head_dim": 10}
    config |= {"v_head_dim": 14, "num_key_value_heads": HEADS}
    mixer = modules("q_a_proj", 28, WIDTH) | modules("q_a_layernorm", 28)
    mixer |= modules("q_b_proj", HEADS * (10 + HEAD_DIM), 28) | modules("o_proj", WIDTH, HEADS * 14)
    mixer |= modules("kv_a_proj_with_mqa", 20 + HEAD_DIM, WIDTH) | modules("kv_a_layernorm", 20)
    layer = NORMS | under("self_attn", mixer | modules("kv_b_proj", HEADS * (10 + 14), 20))
    return Model(TEXT | SIGMOID | config, decoder(layer | MLP, layer | SIGMOID_MLP))


def minimax_m2():
    expert = modules("w1 w3", INNER, WIDTH) | modules("w2", WIDTH, INNER)
    mixture = modules("gate", EXPERTS, WIDTH) | {"e_score_correction_bias": (EXPERTS,)}
    mixture |= numbered("experts", *[expert] * EXPERTS)
    config = TEXT | rope(partial_rotary_factor=0.5) | {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
    return Model(config, decoder(NORMS | attention() | WIDE_NORMS | under("block_sparse_moe", mixture)))


def gpt_oss():
    experts = {"gate_up_proj": (EXPERTS, WIDTH, 2 * INNER), "gate_up_proj_bias": (EXPERTS, 2 * INNER)}
    experts |= {"down_proj": (EXPERTS, INNER, WIDTH), "down_proj_bias": (EXPERTS, WIDTH)}
    layer = NORMS | attention(bias=True) | {"self_attn.o_proj.bias": (WIDTH,), "self_attn.sinks": (HEADS,)}
    layer |= modules("mlp.router", EXPERTS, WIDTH, bias=True) | under("mlp.experts", experts)
    config = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "swiglu_limit": 1.0}
    return Model(TEXT | MIXED_WINDOWS | config, decoder(layer))


def gemma4(base="model", sparse=False, layer_embeddings=False):
    """Full layers have heads twice as wide, and their keys serve as values."""
    config = GEMMA | MIXED_WINDOWS | {"global_head_dim": 2 * HEAD_DIM, "attention_k_eq_v": True}
    config["rope_parameters"] = {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    }
    config["hidden_size_per_layer_input"] = 0
    shared, shapes = GEMMA2_LAYER | {"layer_scalar": (1,)}, {}
    if sparse:
        config |= {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2}
        config |= {"moe_intermediate_size": EXPERT_INNER}
        shared |= modules("post_feedforward_layernorm_1 post_feedforward_layernorm_2", WIDTH)
        shared |= modules("pre_feedforward_layernorm_2", WIDTH) | modules("router.proj", EXPERTS, WIDTH)
        shared |= {"router.scale": (WIDTH,), "router.per_expert_scale": (EXPERTS,)}
        shared["experts.gate_up_proj"] = (EXPERTS, 2 * EXPERT_INNER, WIDTH)
        shared["experts.down_proj"] = (EXPERTS, WIDTH, EXPERT_INNER)
    if layer_embeddings:
        config |= {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCAB}
        shared |= modules("per_layer_input_gate", 10, WIDTH) | modules("per_layer_projection", WIDTH, 10)
        shared |= modules("post_per_layer_input_norm", WIDTH)
        shapes = modules("embed_tokens_per_layer", VOCAB, 10 * LAYERS) | modules(
            "per_layer_projection_norm", 10
        )
        shapes |= modules("per_layer_model_projection", 10 * LAYERS, WIDTH)
    full = (
        shared | attention(head_dim=2 * HEAD_DIM) | modules("self_attn.q_norm self_attn.k_norm", 2 * HEAD_DIM)
    )
    del full["self_attn.v_proj.weight"]
    return Model(config, decoder(shared | HEAD_NORMS, full, base=base, tied=True) | under(base, shapes))


def with_unused_towers(text):
    return Model({"text_config": text.config} | TIED, text.shapes)


def mamba(heads=6, head_dim=24, groups=2, state=10):
    channels = heads * head_dim + 2 * groups * state
    shapes = modules("in_proj", heads * head_dim + channels + heads, WIDTH) | modules(
        "norm", heads * head_dim
    )
    shapes |= modules("conv1d", channels, 1, 4, bias=True) | modules("out_proj", WIDTH, heads * head_dim)
    return shapes | dict.fromkeys(("A_log", "dt_bias", "D"), (heads,))


def nemotron_h():
    def mlp(inner):
        return modules("up_proj", inner, WIDTH) | modules("down_proj", WIDTH, inner)

    mixture = (
        SIGMOID_GATE
        | numbered("experts", *[mlp(EXPERT_INNER)] * ROUTED)
        | under("shared_experts", mlp(INNER))
    )
    attends = {name.removeprefix("self_attn."): shape for name, shape in attention().items()}
    blocks = [
        modules("norm", WIDTH) | under("mixer", each) for each in (mamba(), mixture, attends, mlp(INNER))
    ]
    body = modules("embeddings", VOCAB, WIDTH) | modules("norm_f", WIDTH) | numbered("layers", *blocks)
    config = TEXT | SIGMOID | {"hybrid_override_pattern": "ME*-", "num_hidden_layers": 4}
    config |= {"mamba_num_heads": 6, "mamba_head_dim": 24, "n_groups": 2, "ssm_state_size": 10}
    config |= {"moe_shared_expert_intermediate_size": INNER}
    return Model(config, under("backbone", body) | modules("lm_head", VOCAB, WIDTH))


def granite_hybrid():
    rest = NORMS | modules("shared_mlp.input_linear", 2 * EXPERT_INNER, WIDTH)
    rest |= modules("shared_mlp.output_linear", WIDTH, EXPERT_INNER)
    mixture = modules("input_linear", EXPERTS, 2 * INNER, WIDTH) | modules(
        "output_linear", EXPERTS, WIDTH, INNER
    )
    rest |= under("block_sparse_moe", mixture | modules("router.layer", EXPERTS, WIDTH))
    config = TEXT | GRANITE | {"layer_types": ["linear_attention", "full_attention"]}
    config |= {"mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 10}
    config |= {
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": EXPERT_INNER,
    }
    return Model(config, decoder(rest | under("mamba", mamba()), rest | attention()))


def lfm2():
    rest = modules("operator_norm ffn_norm", WIDTH) | modules("feed_forward.w2", WIDTH, INNER)
    rest |= modules("feed_forward.w1 feed_forward.w3", INNER, WIDTH)
    conv = (
        modules("conv", WIDTH, 1, 3)
        | modules("in_proj", 3 * WIDTH, WIDTH)
        | modules("out_proj", WIDTH, WIDTH)
    )
    attends = {name.replace("o_proj", "out_proj"): shape for name, shape in attention().items()}
    attends |= modules("self_attn.q_layernorm self_attn.k_layernorm", HEAD_DIM)
    body = modules("embed_tokens", VOCAB, WIDTH) | modules("embedding_norm", WIDTH)
    body |= numbered("layers", rest | under("conv", conv), rest | attends)
    config = TEXT | TIED | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    return Model(config, under("model", body))


_YARN = rope("yarn", factor=32.0, original_max_position_embeddings=64, mscale=1.0, mscale_all_dim=1.0)
_MIXTURES = {
    "glm4_moe": glm4_moe(),
    "glm4_moe_lite": latent(mlp_layer_types=["dense", "sparse"]),
    "deepseek_v3": latent(first_k_dense_replace=1, **_YARN),
    "minimax_m2": minimax_m2(),
    "gpt_oss": gpt_oss(),
    "gemma4_text": gemma4(layer_embeddings=True),
    "gemma4_unified": with_unused_towers(gemma4(LANGUAGE)),
    "gemma4": with_unused_towers(gemma4(LANGUAGE, sparse=True)),
    "nemotron_h": nemotron_h(),
    "granitemoehybrid": granite_hybrid(),
    "lfm2": lfm2(),
}
MIXTURES = {
    name: Model(model.config | {"model_type": name}, model.shapes) for name, model in _MIXTURES.items()
}
