"""One tokenizer of each kind, loaded by truestep and, as the reference, by transformers."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download, try_to_load_from_cache

from truestep.text.tokenizer import Tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

LLAMA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'system' %}<<SYS>> {{ message.content }} <</SYS>>"
    "{% elif message.role == 'user' %}[INST] {{ message.content }} [/INST]"
    "{% elif message.role == 'assistant' %} {{ message.content }}{{ eos_token }}"
    "{% else %}{{ raise_exception('no tools here') }}{% endif %}"
    "{% endfor %}{% if think %} hmm{% endif %}"
)


def write_llama_tokenizer(folder: Path, **config) -> Path:
    """A small tokenizer in Llama 2's format: a BOS, `▁` for a space, and byte tokens for the rest."""
    from tokenizers import Tokenizer, decoders, models, normalizers, processors

    special = ["<unk>", "<s>", "</s>"]
    merges = [("▁", "▁"), ("▁", "h"), ("l", "l"), ("▁h", "e"), ("▁he", "ll"), ("▁hell", "o"), ("▁", "a")]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdehlorwé.", *map("".join, merges)]
    vocab = {piece: token_id for token_id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    # Some checkpoints ship with these set, and they must never apply.
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "add_bos_token": True,
        "chat_template": LLAMA_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    return folder


def load_both(folder: Path):
    from transformers import AutoTokenizer

    return Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session")
def smollm():
    if isinstance(cached := try_to_load_from_cache(SMOLLM, "tokenizer.json"), str):
        return load_both(Path(cached).parent)
    return load_both(Path(snapshot_download(SMOLLM, allow_patterns=["*.json"])))


@pytest.fixture(scope="session")
def make_llama(tmp_path_factory):
    return lambda **config: load_both(write_llama_tokenizer(tmp_path_factory.mktemp("llama"), **config))


@pytest.fixture(scope="session")
def llama(make_llama):
    return make_llama()


@pytest.fixture(scope="session")
def legacy_llama(make_llama):
    """The pipeline as the file has it. `LlamaTokenizer` replaces its normalizers with Metaspace."""
    return make_llama(tokenizer_class="PreTrainedTokenizerFast")


@pytest.fixture(scope="session", params=["smollm", "llama", "legacy_llama"])
def both(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def llama_folder(tmp_path):
    return write_llama_tokenizer(tmp_path)
