"""Opening a checkpoint of one of our families, from safetensors or GGUF."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truestep.checkpoints.checkpoint import Catalog, Checkpoint
from truestep.checkpoints.gguf.architecture import Architecture
from truestep.checkpoints.quantization import OnlineQuantization
from truestep.models import (
    bert,
    check_supported,
    deepseek_v3,
    gemma,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    minimax_m2,
    mistral3,
    modernbert,
    nemotron_h,
    nomic_bert,
    olmo,
    phi,
    phi3,
    qwen2,
    qwen3,
    qwen3_5_gguf,
    qwen3_moe,
    settle_images,
    smollm3,
)
from truestep.store import Store

GGUF_ARCHITECTURES: tuple[type[Architecture], ...] = (
    *(llama.LlamaGguf, mistral3.Mistral3Gguf, smollm3.SmolLm3Gguf, granite.GraniteGguf, olmo.OlmoGguf),
    *(qwen2.Qwen2Gguf, qwen2.Qwen2VlGguf, qwen3.Qwen3Gguf, qwen3.Qwen3VlGguf),
    *(qwen3_moe.Qwen3MoeGguf, qwen3_moe.Qwen3VlMoeGguf),
    *(qwen3_5_gguf.Qwen35Gguf, qwen3_5_gguf.Qwen35MoeGguf, qwen3_5_gguf.Qwen3NextGguf),
    *(gemma.GemmaGguf, gemma2.Gemma2Gguf, gemma3.Gemma3Gguf, gemma4.Gemma4Gguf),
    *(gpt_oss.GptOssGguf, deepseek_v3.DeepSeekGguf, glm4_moe.Glm4MoeGguf, minimax_m2.MiniMaxM2Gguf),
    *(nemotron_h.NemotronHGguf, nemotron_h.NemotronHMoeGguf, granite.GraniteHybridGguf, lfm2.Lfm2Gguf),
    *(phi.PhiGguf, phi3.Phi3Gguf, gpt2.Gpt2Gguf),
    *(bert.BertGguf, nomic_bert.NomicBertGguf, modernbert.ModernBertGguf, gemma3.EmbeddingGemmaGguf),
)
CATALOG = Catalog({each.name: each for each in GGUF_ARCHITECTURES}, check_supported)


def open_checkpoint(
    model: str,
    revision: str | None = None,
    root: Path | None = None,
    quantization: OnlineQuantization | None = None,
    overrides: Mapping[str, Any] | None = None,
    store: Store | None = None,
) -> Checkpoint:
    checkpoint = Checkpoint.open(model, revision, root, quantization, overrides, CATALOG, store)
    settle_images(checkpoint)
    return checkpoint
