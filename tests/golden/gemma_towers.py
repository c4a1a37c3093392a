"""Gemma with its towers, under the published tensor names."""

from tests.golden.families import (
    DECODERS,
    IMAGE,
    LANGUAGE,
    LAYERS,
    PIXELS,
    TIED,
    TOWER_INNER,
    TOWER_WIDTH,
    VISION_END,
    VISION_START,
    WIDTH,
    Model,
    modules,
    numbered,
    under,
)
from tests.golden.mixtures import gemma4

TOKENS = {"image_token_id": IMAGE, "boi_token_id": VISION_START, "eoi_token_id": VISION_END}


def gemma3_vl():
    text, siglip, former = DECODERS["gemma3"], DECODERS["idefics3"], "model.vision_model."
    tower = {name.removeprefix("model."): x for name, x in siglip.shapes.items() if name.startswith(former)}
    projector = modules("mm_soft_emb_norm", TOWER_WIDTH) | {
        "mm_input_projection_weight": (TOWER_WIDTH, WIDTH)
    }
    config = (
        text.config | TOKENS | {"vision_config": siglip.config["vision_config"], "mm_tokens_per_image": 16}
    )
    shapes = text.shapes | under("vision_tower", tower) | under("multi_modal_projector", projector)
    return Model(config, shapes, PIXELS | {"size": {"height": 32, "width": 32}, "resample": 2})


def gemma4_vl():
    text, width = gemma4(LANGUAGE, layer_embeddings=True), TOWER_WIDTH
    layer = modules(" ".join(f"self_attn.{x}_proj.linear" for x in "qkvo"), width, width)
    layer |= modules("self_attn.q_norm self_attn.k_norm", width // 2)
    layer |= modules("input_layernorm post_attention_layernorm", width)
    layer |= modules("pre_feedforward_layernorm post_feedforward_layernorm", width)
    layer |= modules("mlp.gate_proj.linear mlp.up_proj.linear", TOWER_INNER, width)
    layer |= modules("mlp.down_proj.linear", width, TOWER_INNER)
    tower = numbered("encoder.layers", *[layer] * LAYERS) | modules("patch_embedder.input_proj", width, 12)
    tower |= {
        "patch_embedder.position_embedding_table": (2, 64, width),
        "std_bias": (width,),
        "std_scale": (width,),
    }
    vision = {"hidden_size": width, "intermediate_size": TOWER_INNER, "num_hidden_layers": LAYERS}
    vision |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": width // 2,
        "standardize": True,
    }
    vision |= {"patch_size": 2, "position_embedding_size": 64}
    config = {"model_type": "gemma4", "vision_config": vision} | TOKENS | TIED
    config["text_config"] = text.config | {"use_bidirectional_attention": "vision"}
    shapes = text.shapes | under("model.vision_tower", tower)
    shapes |= modules("model.embed_vision.embedding_projection", WIDTH, width)
    return Model(config, shapes, {"patch_size": 2, "max_soft_tokens": 70})


def gemma4_unified_vl():
    text, width, pixels = gemma4(LANGUAGE), TOWER_WIDTH, 3 * 6 * 6
    tower = {
        "patch_dense.weight": (width, pixels),
        "patch_dense.bias": (width,),
        "pos_embedding": (64, 2, width),
    }
    for norm, size in [("patch_ln1", pixels), ("patch_ln2", width), ("pos_norm", width)]:
        tower |= {f"{norm}.weight": (size,), f"{norm}.bias": (size,)}
    vision = {"patch_size": 2, "mm_embed_dim": width, "output_proj_dims": width, "mm_posemb_size": 64}
    config = {"model_type": "gemma4_unified", "vision_config": vision, "text_config": text.config}
    shapes = text.shapes | under("model.vision_embedder", tower)
    shapes |= modules("model.embed_vision.embedding_projection", WIDTH, width)
    return Model(config | TOKENS | TIED, shapes, {"patch_size": 2, "max_soft_tokens": 70})


GEMMA_TOWERS = {
    "gemma3 with images": gemma3_vl(),
    "gemma4 with images": gemma4_vl(),
    "gemma4_unified with images": gemma4_unified_vl(),
}
