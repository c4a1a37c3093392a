"""Mean KL divergence from the 16-bit model, over the whole vocabulary, for quantised weights and caches.

    python benchmarks/quality.py MODEL --reference FOLDER [--quantization int8 int4] [--gguf FILE ...]
        [--kv-cache-dtype float16 int8] [--llama-gguf FILE ... --llama-python PYTHON]

The text is the 16-bit model's own replies, sampled with fixed seeds. `truestep quantize` calibrates on
other prompts. FOLDER keeps the text and its 16-bit log-probabilities (2 GB for SmolLM2) for later runs.
llama.cpp runs through the llama-cpp-python package of the given interpreter.
"""

import argparse
import json
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from truestep import Engine
from truestep.checkpoints.quantization import OnlineQuantization
from truestep.hardware import usable_cpus
from truestep.models import bytes_to_load
from truestep.models.opening import open_checkpoint

QUESTIONS = (
    "Explain how vaccines work.",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "What were the causes of the French Revolution?",
    "Give me a recipe for a vegetable curry.",
    "A train covers 180 km in 2.5 hours. Work out its speed, step by step.",
    "Compare renting a home with buying one.",
    "Write an email that asks a colleague to review a report.",
    "How does a refrigerator keep food cold?",
    "Write a speech for a friend's wedding.",
    "What is a hash table, and when is it the wrong choice?",
    "Describe daily life in a medieval town.",
    "How should a beginner train for a 10 km race?",
    "Why do some birds migrate?",
    "Review an imaginary film about a jazz pianist.",
    "What should I know before adopting a dog?",
)
REPLY_TOKENS = 256
LLAMA = """
import json, sys, llama_cpp
threads = dict.fromkeys(["n_threads", "n_threads_batch"], int(sys.argv[2]))
model = llama_cpp.Llama(sys.argv[1], n_ctx=512, logits_all=True, flash_attn=True, verbose=False, **threads)
for prompt, reply in json.load(sys.stdin):
    model.reset()
    model.eval(prompt + reply)
    sys.stdout.buffer.write(model.scores[len(prompt) - 1 : len(prompt + reply) - 1].tobytes())
"""
SETTINGS = {"max_logprobs": 1 << 20, "max_score_entries": 1 << 40, "enable_prefix_caching": False}
Texts = list[tuple[list[int], list[int]]]


def count(texts: Texts) -> int:
    return sum(len(reply) for _, reply in texts)


def our_logprobs(engine: Engine, texts: Texts, vocabulary: int) -> Iterator[np.ndarray]:
    for prompt, reply in texts:
        yield engine.score(prompt, [reply], candidates=np.arange(vocabulary))[0].candidate_logprobs


def llama_logprobs(command: list, texts: Texts, vocabulary: int) -> Iterator[np.ndarray]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
        peer.stdin.write(json.dumps(texts).encode())
        peer.stdin.close()
        for _, reply in texts:
            data = peer.stdout.read(4 * len(reply) * vocabulary)
            logits = np.frombuffer(data, np.float32).reshape(len(reply), vocabulary)
            logits = logits - logits.max(axis=1, keepdims=True)
            yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def prepare_reference(model: str, folder: Path, tokens: int, vocabulary: int, settings: dict) -> Texts:
    """The first texts that make up the tokens. Any that the folder lacks are added to it."""
    index = folder / "texts.json"
    texts = json.loads(index.read_text()) if index.exists() else []
    if count(texts) < tokens:
        folder.mkdir(parents=True, exist_ok=True)
        with Engine(model, kv_cache_dtype="float32", **settings) as engine:
            while count(texts) < tokens:
                chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
                replies = engine.chat(chats, max_tokens=REPLY_TOKENS, temperature=0.8, seed=len(texts))
                added = [(reply.prompt_token_ids, reply.token_ids) for reply in replies]
                for number, logprobs in enumerate(our_logprobs(engine, added, vocabulary), len(texts)):
                    np.save(folder / f"{number}.npy", logprobs)
                texts += added
                index.write_text(json.dumps(texts))
    while count(texts[:-1]) >= tokens:
        texts.pop()
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--reference", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--tokens", type=int, default=10_000, help="at least")
    parser.add_argument("--quantization", nargs="*", choices=["int8", "int4"], default=["int8", "int4"])
    parser.add_argument("--kv-cache-dtype", nargs="*", choices=["float16", "int8"], default=[])
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="files to run in truestep")
    parser.add_argument("--llama-gguf", type=Path, nargs="*", default=[], help="files to run in llama.cpp")
    parser.add_argument("--llama-python", default="python3")
    parser.add_argument("--threads", type=int, default=usable_cpus())
    options = parser.parse_args()

    checkpoint, settings = open_checkpoint(options.model), SETTINGS | {"threads": options.threads}
    vocabulary, folder = checkpoint.config.vocab_size, options.reference / checkpoint.source_version
    texts = prepare_reference(options.model, folder, options.tokens, vocabulary, settings)

    def report(name: str, size: int, results: Iterable[np.ndarray]) -> None:
        total = 0.0
        for number, logprobs in enumerate(results):
            exact = np.load(folder / f"{number}.npy")
            total += (np.exp(exact) * (exact - logprobs)).sum(dtype=np.float64)
        tokens = count(texts)
        print(f"{name}, {size / 1e6:.1f} MB: mean KL {total / tokens:.5f} over {tokens} tokens", flush=True)

    for width in options.quantization:
        size = bytes_to_load(open_checkpoint(options.model, quantization=OnlineQuantization(int(width[-1]))))
        with Engine(options.model, quantization=width, **settings) as engine:
            report(f"truestep {width}", size, our_logprobs(engine, texts, vocabulary))
    for dtype in options.kv_cache_dtype:
        with Engine(options.model, kv_cache_dtype=dtype, **settings) as engine:
            results = our_logprobs(engine, texts, vocabulary)
            report(f"truestep with a {dtype} cache", checkpoint.weight_bytes, results)
    for file in options.gguf:
        size = open_checkpoint(str(file)).weight_bytes
        with Engine(file, **settings) as engine:
            report(f"truestep {file}", size, our_logprobs(engine, texts, vocabulary))
    for file in options.llama_gguf:
        size = open_checkpoint(str(file)).weight_bytes
        command = [options.llama_python, "-c", LLAMA, file, str(options.threads)]
        report(f"llama.cpp {file}", size, llama_logprobs(command, texts, vocabulary))


if __name__ == "__main__":
    main()
