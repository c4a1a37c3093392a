"""`truestep quantize`, whose files are read back by the gguf package and by an engine."""

import hashlib
import json
import shutil

import gguf
import numpy as np
import pytest
import tokenizers
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file
from transformers import LlamaTokenizer

from tests.checkpoints.editing import edit_tensors
from tests.checkpoints.gguf_files import save_gguf
from tests.golden import files
from tests.golden.model_cases import WIDE
from tests.support.models import reference_logprobs, save_tiny_llama
from truestep import Engine
from truestep.engine.model_files import load_tokenizer
from truestep.errors import CheckpointError
from truestep.models.opening import open_checkpoint
from truestep.models.rope import divided_rope, make_rope
from truestep.text.gguf_tokenizer import SPLITTINGS, byte_level
from truestep.text.tokenizer import Tokenizer
from truestep.tools.cli import jobs as command
from truestep.tools.cli.main import main
from truestep.tools.quantizer import rounding
from truestep.tools.quantizer.convert import STACKS, choose_types
from truestep.tools.quantizer.output import describe_tokenizer, size_in_file

SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
SHAPE |= {"head_dim": 16, "vocab_size": 300}
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}{{ strftime_now('%f') }}"
PIECES = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
]
TEXT = "He said: the 17  2 théâtres<|im_end|>\n"


@pytest.fixture(autouse=True)
def leave_the_process_alone(monkeypatch):
    monkeypatch.setattr(command, "prepare_process", lambda config: None)


def save_model(folder, splitting="smollm", **config):
    save_tiny_llama(folder, **SHAPE | config)
    vocabulary = {piece: id for id, piece in enumerate([*PIECES, "he", "the"])}
    backend = byte_level(["h e", "t he"], vocabulary, SPLITTINGS[splitting])
    backend.add_special_tokens(PIECES[:3])
    backend.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE, added_tokens_decoder={})
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def quantize(model, folder, *flags):
    return main(["quantize", str(model), "-o", str(folder), "--calibration-tokens", "400", *flags])


def written(model, folder, *flags):
    assert quantize(model, folder, *flags) == 0
    [path] = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "tiny", attention_bias=True, mlp_bias=True)


def test_the_gguf_package_finds_every_tensor(model, tmp_path):
    path = written(model, tmp_path)
    assert path.name == "tiny-Q4_0.gguf"
    found = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    assert {tensor.tensor_type.name for tensor in found.values()} == {"F32", "Q4_0", "Q5_0", "Q8_0"}
    plain, _ = save_gguf(model, tmp_path / "plain", {"*": "F32"})
    expected = {tensor.name: tensor.data.view(np.float32) for tensor in gguf.GGUFReader(plain).tensors}
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        error = gguf.dequantize(tensor.data, tensor.tensor_type) - expected[name]
        most = {"F32": 0, "Q8_0": 0.01, "Q5_0": 0.1, "Q4_0": 0.2}[tensor.tensor_type.name]
        assert np.linalg.norm(error) <= most * np.linalg.norm(expected[name]), name


@pytest.mark.parametrize("tied", [False, True])
def test_its_folder_is_served_and_beats_plain_rounding(tmp_path, tied):
    model = save_model(tmp_path / "model", tie_word_embeddings=tied)
    written(model, tmp_path / "out", "--calibration-tokens", "1500")
    types = {"*": "Q4_0", "token_embd" if tied else "output": "Q8_0"}
    _, plain = save_gguf(model, tmp_path, types)
    chat = [{"role": "user", "content": TEXT}]
    with Engine(tmp_path / "out", threads=1, kv_cache_tokens=512, max_logprobs=300) as engine:
        reply = engine.chat(chat, max_tokens=300, seed=5, ignore_eos=True)
        ids = reply.prompt_token_ids + reply.token_ids
        ours = engine.score(ids[:1], [ids[1:]], candidates=np.arange(300))[0].candidate_logprobs
    original = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    assert original.decode(ids, skip_special_tokens=False).startswith(f"<|im_start|>{TEXT}<|im_end|>")
    exact, theirs = (reference_logprobs(each, ids)[:-1] for each in (model, plain))
    assert (np.exp(exact) * (exact - ours)).sum() < 0.9 * (np.exp(exact) * (exact - theirs)).sum()


def test_threads_instruction_sets_paths_and_the_time_change_no_byte(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    first = written(model, tmp_path / "a", "--threads", "1", "--isa", "portable")
    assert first.read_bytes() == written(copy, tmp_path / "b", "--threads", "2").read_bytes()


def test_every_machine_writes_these_bytes(tmp_path):
    """The hash was recorded from this quantiser. It is to change only when the quantiser is meant to."""
    path = written(files.save_gguf(tmp_path, WIDE, "BF16"), tmp_path / "out")
    content = b"".join(tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors)
    assert hashlib.sha256(content).hexdigest()[:16] == "3f3b9584b9fd54b3"


def test_the_source_leaves_no_copy_in_the_weight_cache(model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    written(model, tmp_path / "out")
    assert not (tmp_path / "home/truestep").exists()


def test_a_16_bit_gguf_file_is_a_source_too(model, tmp_path):
    keys = describe_tokenizer(checkpoint := open_checkpoint(str(model)), load_tokenizer(checkpoint))
    source, _ = save_gguf(model, tmp_path / "source", {"*": "BF16"}, {}, keys)
    assert written(source, tmp_path / "a").read_bytes() == written(model, tmp_path / "b").read_bytes()


@pytest.mark.parametrize("kind", ["linear", "yarn", "llama3"])
def test_rope_scaling_is_kept(tmp_path, kind):
    rope = {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0}
    rope |= {} if kind == "linear" else {"original_max_position_embeddings": 128}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    model = save_model(tmp_path / "model", rope_parameters=rope)
    config = open_checkpoint(str(written(model, tmp_path / "out", "--calibration-tokens", "8"))).config
    ours, expected = make_rope(config.rope_parameters, 16, 512), make_rope(rope, 16, 512)
    ours = divided_rope(ours, config.rope_divisors) if config.rope_divisors else ours
    assert_allclose(ours.frequencies, expected.frequencies, rtol=2e-7)
    assert ours.magnitude == expected.magnitude


@pytest.mark.parametrize("type_name", [*rounding.CODE_BITS, "Q6_K"])
def test_the_gguf_package_reads_the_blocks(type_name):
    rows = np.random.default_rng(0).standard_normal((9, 512), np.float32)
    rows[2] = 0
    values = gguf.dequantize(rounding.encode(rows, type_name), gguf.GGMLQuantizationType[type_name])
    assert np.linalg.norm(values - rows) < 1.6 * 2.0 ** -int(type_name[1]) * np.linalg.norm(rows)
    assert_array_equal(values[2], 0)


def test_llama_3_8b_stays_near_the_size_of_q4_0():
    shapes = {"q_proj": (4096, 4096), "o_proj": (4096, 4096), "k_proj": (1024, 4096), "v_proj": (1024, 4096)}
    shapes |= {"gate_proj": (14336, 4096), "up_proj": (14336, 4096), "down_proj": (4096, 14336)}
    modules = [module for stack in STACKS for module in stack]
    shapes = {f"model.layers.{n}.{x}.weight": shapes[x.partition(".")[2]] for n in range(32) for x in modules}
    shapes |= dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (128256, 4096))
    size = sum(size_in_file(shapes[name], kind) for name, kind in choose_types(shapes, 32).items())
    assert 1.03 < size / (4.34 * 2**30) < 1.05  # llama.cpp's file


def described(folder):
    checkpoint = open_checkpoint(str(folder))
    return describe_tokenizer(checkpoint, load_tokenizer(checkpoint))


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "llama-bpe", "smaug-bpe", "qwen2", "tekken"])
def test_each_way_of_splitting_is_recognised(tmp_path, name):
    assert described(save_model(tmp_path, name))["tokenizer.ggml.pre"] == name


def test_a_sentencepiece_tokenizer(tmp_path):
    save_tiny_llama(tmp_path, **SHAPE)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        (tmp_path / name).unlink()
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [*"▁theca", "▁t", "he", "▁the", "at", "▁c", "▁cat", "th"]
    merges = [("t", "h"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("▁", "c"), ("▁c", "at")]
    theirs = LlamaTokenizer({token: id for id, token in enumerate(tokens)}, merges, add_bos_token=True)
    theirs.save_pretrained(tmp_path)
    ours = Tokenizer.from_gguf(described(tmp_path), "x.gguf")
    assert ours.encode("the cat hath thé 🚀") == theirs.encode("the cat hath thé 🚀")


def test_an_unknown_way_of_splitting_is_refused(tmp_path):
    edit_json(save_model(tmp_path) / "tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    with pytest.raises(CheckpointError, match="splits text in none of these ways"):
        described(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen2"}, "has model_type 'qwen2'; quantize supports llama and mistral"),
        ({"model_type": "mistral", "sliding_window": 64}, "has a sliding_window"),
        ({"hidden_act": "gelu"}, "has hidden_act 'gelu'"),
        ({"num_hidden_layers": 3}, "is missing"),
    ],
)
def test_refusals(model, tmp_path, capsys, changes, message):
    edit_json(shutil.copytree(model, tmp_path / "model") / "config.json", **changes)
    assert quantize(tmp_path / "model", tmp_path / "out") == 1
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))


def test_odd_widths_and_unwritable_folders_are_refused(model, tmp_path, capsys):
    assert quantize(save_model(tmp_path, intermediate_size=100), tmp_path) == 1
    assert "inputs; GGUF needs a multiple of 32" in capsys.readouterr().err
    assert quantize(model, model / "config.json") == 1
    assert "cannot write" in capsys.readouterr().err


def test_a_file_is_replaced_only_on_request_and_by_a_whole_one(model, tmp_path, capsys):
    model, out = shutil.copytree(model, tmp_path / "tiny"), tmp_path / "out"
    out.mkdir()
    (path := out / "tiny-Q4_0.gguf").write_text("old")
    assert quantize(model, out) == 1
    assert "add --overwrite" in capsys.readouterr().err
    name, weights = "model.layers.1.mlp.down_proj.weight", load_file(model / "model.safetensors")
    edit_tensors(model / "model.safetensors", {name: weights[name] * 1e7})  # beyond a float16 scale
    assert quantize(model, out, "--overwrite") == 1
    assert f"{name} are too large" in capsys.readouterr().err
    assert (list(out.iterdir()), path.read_text()) == ([path], "old")
    edit_tensors(model / "model.safetensors", {name: weights[name]})
    assert written(model, out, "--overwrite").read_bytes().startswith(b"GGUF")
    assert quantize(path, tmp_path) == 1
    assert "needs 16- or 32-bit weights" in capsys.readouterr().err


def test_too_little_memory_is_refused_at_once(tmp_path, capsys, monkeypatch):
    model = save_tiny_llama(tmp_path / "tiny", hidden_size=96, intermediate_size=64, head_dim=16)
    monkeypatch.setattr("truestep.hardware.available_memory", lambda: 1 << 20)
    assert quantize(model, tmp_path / "out") == 1
    assert "of memory for the weights" in capsys.readouterr().err
    assert not list((tmp_path / "out").iterdir())


def test_a_folder_with_two_files_is_refused(tmp_path):
    for name in ("a.gguf", "b.gguf"):
        (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match=r"2 GGUF files: name one of a\.gguf, b\.gguf"):
        open_checkpoint(str(tmp_path))
