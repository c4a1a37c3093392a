import ctypes
import gc
import hashlib
import json
import os
import platform
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers
from tokenizers import Tokenizer as Backend

from truestep.errors import CheckpointError, InvalidRequestError
from truestep.text.tokenizer import Tokenizer, tokenizer_fingerprint

TEXTS = [
    "",
    " ",
    "hello world",
    "  hello , a . ",
    "é🦩龘\n\t\x00",
    "a</s> hello<|im_end|> b",
    "it 's \ufffd",
    "hello " * 100,
]


def wrap(backend):
    from transformers import PreTrainedTokenizerFast

    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Backend(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


@pytest.mark.parametrize("special", [True, False])
def test_encoding_and_decoding_equal_transformers(both, special):
    tokenizer, reference = both
    for text in TEXTS:
        ids = tokenizer.encode(text, add_special_tokens=special)
        assert ids == reference.encode(text, add_special_tokens=special)
        for skip in (True, False):
            expected = reference.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False)
            assert tokenizer.decode(ids, skip_special_tokens=skip) == expected


def test_every_token_decodes_as_in_transformers(both):
    tokenizer, reference = both
    backend = reference.backend_tokenizer
    letter = reference.convert_tokens_to_ids("a")
    for token_id in range(tokenizer.size):
        assert tokenizer.decode([token_id]) == backend.decode([token_id], False)
        assert "a" + tokenizer.token_text(token_id) == backend.decode([letter, token_id], False)


def test_broken_utf8_decodes_as_in_transformers(smollm):
    tokenizer, reference = smollm
    rng = random.Random(0)
    for _ in range(500):
        ids = rng.choices(range(260), k=8)
        assert tokenizer.decode(ids) == reference.decode(ids)


def test_a_broken_byte_token_does_not_spoil_its_neighbours(llama):
    tokenizer, _ = llama
    assert tokenizer.decode(tokenizer.encode("🦩龘", False)[:-1]) == "🦩\ufffd"


def test_token_bytes_join_to_the_text(both):
    tokenizer, _ = both
    text = "hello é🦩龘\n"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text, False))).lstrip(b" ") == text.encode()


def test_token_bytes_keep_the_leading_space(llama):
    tokenizer, reference = llama
    assert tokenizer.token_bytes(reference.convert_tokens_to_ids("▁hello")) == b" hello"


def test_an_added_token_is_not_read_as_bytes():
    backend = byte_level()
    backend.add_tokens(["café"])
    assert wrap(backend).token_bytes(256) == "café".encode()


@pytest.mark.parametrize("decoder", [decoders.Metaspace(), decoders.WordPiece(cleanup=False), None])
def test_other_decoders(decoder):
    backend = Backend(models.WordLevel({"▁a": 0, "b": 1, "##c": 2, "▁": 3, "▁▁": 4}, unk_token="b"))
    backend.decoder = decoder
    tokenizer, rng = wrap(backend), random.Random(0)
    for _ in range(50):
        ids = rng.choices(range(5), k=4)
        assert tokenizer.decode(ids) == backend.decode(ids)


def test_ids_beyond_the_tokenizer_are_empty(both):
    tokenizer, _ = both
    ids = [tokenizer.size, 2**40, -1]
    assert [tokenizer.token_bytes(token_id) for token_id in ids] == [b""] * 3
    assert tokenizer.decode(ids) == ""


def test_size_is_the_highest_id_plus_one():
    tokenizer = wrap(Backend(models.WordLevel({"a": 0, "b": 9}, unk_token="a")))
    assert (tokenizer.size, tokenizer.token_bytes(5), tokenizer.eos_token_id) == (10, b"", None)


def test_attributes(both):
    tokenizer, reference = both
    assert tokenizer.size == len(reference)
    for name in ("eos_token_id", "eos_token", "bos_token", "pad_token", "chat_template"):
        assert getattr(tokenizer, name) == getattr(reference, name)


def test_the_fingerprint_follows_its_recipe(both):
    tokenizer, reference = both
    pairs = sorted([token_id, token] for token, token_id in reference.get_vocab().items())
    expected = hashlib.sha256(json.dumps(pairs, separators=(",", ":")).encode()).hexdigest()
    assert tokenizer.fingerprint == tokenizer_fingerprint(reference) == expected


def test_a_lone_surrogate_is_refused(llama):
    with pytest.raises(InvalidRequestError, match=r"U\+D83E"):
        llama[0].encode("a\ud83e")


def test_a_hopeless_text_is_refused_without_encoding(both, monkeypatch):
    tokenizer, _ = both
    monkeypatch.delattr(Tokenizer, "_encode")
    with pytest.raises(InvalidRequestError, match=r"at least \d+ tokens \(600000 characters\).* 100 tokens"):
        tokenizer.encode("hello " * 100_000, max_tokens=100)


@pytest.mark.parametrize("unit", ["hello ", "龘"])
def test_a_text_without_a_bound_is_refused_by_its_start(unit, monkeypatch):
    backend = byte_level()
    backend.normalizer = normalizers.Strip()
    tokenizer, lengths = wrap(backend), []
    encode = tokenizer._encode
    monkeypatch.setattr(tokenizer, "_encode", lambda x, **how: lengths.append(len(x)) or encode(x, **how))
    with pytest.raises(InvalidRequestError, match=r"at least \d+ tokens"):
        tokenizer.encode(unit * 100_000, max_tokens=100)
    assert sum(lengths) < 10_000


def test_a_text_that_fits_is_never_refused(both):
    tokenizer, reference = both
    longest = tokenizer.token_text(max(reference.get_vocab().items(), key=lambda item: len(item[0]))[1])
    # SmolLM2 has no token for the byte 4, and drops it.
    for text in [*TEXTS, longest * 50, " " * 5000, "\x04" * 5000]:
        ids = tokenizer.encode(text, False)
        assert tokenizer.encode(text, False, max_tokens=len(ids)) == ids


def test_pipelines_that_shrink_text_are_not_refused():
    strips, splits, eats, composes = byte_level(), byte_level(), byte_level(), byte_level()
    strips.normalizer = normalizers.Strip()
    splits.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Whitespace(), splits.pre_tokenizer])
    eats.add_special_tokens([AddedToken("<m>", lstrip=True)])
    composes.normalizer = normalizers.NFC()
    fuses = Backend(models.BPE({"?": 0}, [], unk_token="?", fuse_unk=True))
    spaces = " \u2003" * 5000 + "<m>"
    cases = [(strips, spaces), (splits, spaces), (eats, spaces), (fuses, spaces)]
    for backend, text in [*cases, (composes, "\u03b1\u0313\u0300\u0345" * 100)]:
        ids = backend.encode(text).ids
        assert len(ids) < len(text)
        assert wrap(backend).encode(text, max_tokens=len(ids)) == ids


def test_threads_share_one_tokenizer(both):
    tokenizer, _ = both

    def work(index):
        text = TEXTS[index % len(TEXTS)] * 5
        ids = tokenizer.encode(text, add_special_tokens=index % 3 == 0)
        return ids, tokenizer.decode(ids), tokenizer.encode_chat([{"role": "user", "content": text}])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(48))) == list(map(work, range(48)))


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(CheckpointError, match="absent: it is not a folder"):
        Tokenizer.load(tmp_path / "absent")


@pytest.mark.parametrize("keep_config", [True, False])
def test_a_missing_file_is_named(llama_folder, keep_config):
    (llama_folder / "tokenizer.json").unlink()
    if not keep_config:
        (llama_folder / "tokenizer_config.json").unlink()
    with pytest.raises(CheckpointError, match=r"has no tokenizer\.json"):
        Tokenizer.load(llama_folder)


@pytest.mark.parametrize("content", ['{"version": "1.', "{}"])
def test_a_corrupt_file_is_refused(llama_folder, content):
    (llama_folder / "tokenizer.json").write_text(content)
    with pytest.raises(CheckpointError, match="cannot load a tokenizer"):
        Tokenizer.load(llama_folder)


def test_code_in_a_checkpoint_is_not_run(llama_folder):
    config = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (llama_folder / "tokenizer_config.json").write_text(json.dumps(config))
    (llama_folder / "custom.py").write_text("raise SystemExit('the checkpoint ran code')")
    with pytest.raises(CheckpointError, match="custom code"):
        Tokenizer.load(llama_folder)


def test_it_works_quietly_without_torch(llama_folder):
    program = """
import pathlib, sys
sys.modules["torch"] = None
from truestep.text.tokenizer import Tokenizer
assert "transformers" not in sys.modules
tokenizer = Tokenizer.load(pathlib.Path(sys.argv[1]))
print(tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "hello"}])))
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRANSFORMERS_")}
    result = subprocess.run(
        [sys.executable, "-c", program, llama_folder], env=environment, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("<s>[INST] hello [/INST]\n", "")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it asks glibc's allocator")
def test_a_dropped_tokenizer_leaves_no_words_behind():
    libc = ctypes.CDLL(None)
    fields = [("counts", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("rest", ctypes.c_size_t * 2)]
    libc.mallinfo2.restype = type("Info", (ctypes.Structure,), {"_fields_": fields})

    def in_use_after_another():
        backend = Backend(models.BPE({str(digit): digit for digit in range(10)}, []))
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        assert len(wrap(backend).encode(" ".join(map(str, range(10000, 19000))))) == 45000
        del backend
        gc.collect()
        return libc.mallinfo2().in_use

    first = in_use_after_another()
    assert in_use_after_another() - first < 500_000
