"""Mean KL divergence from the 16-bit model, over the whole vocabulary, for quantised weights.

    python benchmarks/quality.py MODEL [--gguf FILE ... --llama-python PYTHON]

The text is the 16-bit model's own replies, sampled with a fixed seed. GGUF files run in llama.cpp, through
the llama-cpp-python package of the given interpreter.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from truestep import Engine

QUESTIONS = (
    "Explain how vaccines work.",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "What were the causes of the French Revolution?",
    "Give me a recipe for a vegetable curry.",
    "A train covers 180 km in 2.5 hours. Work out its speed, step by step.",
    "Compare renting a home with buying one.",
    "Write an email that asks a colleague to review a report.",
)
LLAMA = """
import json, sys, llama_cpp, numpy
model = llama_cpp.Llama(sys.argv[1], n_ctx=512, logits_all=True, flash_attn=True, verbose=False)
rows = []
for prompt, reply in json.load(sys.stdin):
    model.reset()
    model.eval(prompt + reply)
    rows.append(model.scores[len(prompt) - 1 : len(prompt + reply) - 1].copy())
numpy.save(sys.argv[2], numpy.concatenate(rows))
"""
EVERY_TOKEN = {"max_logprobs": 1 << 20, "max_score_entries": 1 << 40}
Texts = list[tuple[list[int], list[int]]]


def our_logprobs(engine: Engine, texts: Texts, vocabulary: int) -> np.ndarray:
    everything = np.arange(vocabulary)
    rows = [engine.score(prompt, [reply], candidates=everything)[0] for prompt, reply in texts]
    return np.concatenate([scores.candidate_logprobs for scores in rows])


def llama_logprobs(python: str, file: Path, texts: Texts) -> np.ndarray:
    with tempfile.NamedTemporaryFile(suffix=".npy") as saved:
        subprocess.run(
            [python, "-c", LLAMA, file, saved.name], input=json.dumps(texts), text=True, check=True
        )
        logits = np.load(saved.name)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--vocabulary", type=int, default=49152)
    parser.add_argument("--tokens", type=int, default=256, help="in each reply, at most")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[])
    parser.add_argument("--llama-python", default="python3")
    options = parser.parse_args()

    with Engine(options.model, kv_cache_dtype="float32", **EVERY_TOKEN) as engine:
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        replies = engine.chat(chats, max_tokens=options.tokens, temperature=0.8, seed=0)
        texts = [(reply.prompt_token_ids, reply.token_ids) for reply in replies]
        exact = our_logprobs(engine, texts, options.vocabulary)

    def report(name: str, logprobs: np.ndarray) -> None:
        divergence = (np.exp(exact) * (exact - logprobs)).sum(axis=1).mean()
        print(f"{name}: mean KL {divergence:.5f} nats over {len(exact)} tokens", flush=True)

    for width in ("int8", "int4"):
        with Engine(options.model, quantization=width, **EVERY_TOKEN) as engine:
            report(f"truestep {width}", our_logprobs(engine, texts, options.vocabulary))
    for file in options.gguf:
        report(f"llama.cpp {file.name}", llama_logprobs(options.llama_python, file, texts))


if __name__ == "__main__":
    main()
