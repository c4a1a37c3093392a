"""Scoring over HTTP against one float32 transformers forward pass for each response, in turn.

python benchmarks/teacher.py text    eight 64-token responses to a 384-token prompt
python benchmarks/teacher.py views   the same for six 800×450 images and a question
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from serving import serving

TEXT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
RESPONSES, RESPONSE_TOKENS, ROUNDS = 8, 64, 3
random = np.random.default_rng()


def random_ids(count: int) -> list[int]:
    return random.integers(300, 30_000, count).tolist()


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - start, result


@torch.inference_mode()
def reference(model: Any, prompt: list[int], response: list[int], pixels: dict[str, Any]) -> list[float]:
    ids = torch.tensor([prompt + response])
    logits = model(input_ids=ids, logits_to_keep=len(response) + 1, use_cache=False, **pixels).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(response)), response].tolist()


def report(name: str, rounds: list[tuple[float, float]]) -> None:
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(theirs / ours for ours, theirs in rounds)
    print(f"{name}: truestep {ours:.2f} s, transformers {theirs:.2f} s, ratio {ratio:.2f}")


def text() -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(TEXT_MODEL, dtype=torch.float32)
    reference(model, random_ids(64), random_ids(8), {})
    rounds = []
    with serving(TEXT_MODEL) as (client, _), ThreadPoolExecutor(RESPONSES) as pool:

        def score(ids: list[int]) -> None:  # as trainers ask: with no word of where the prompt ends
            body = {"prompt": ids, "max_tokens": 1, "prompt_logprobs": 1}
            client.post("/v1/completions", json=body).raise_for_status()

        for _ in range(ROUNDS):
            prompt, responses = random_ids(384), [random_ids(RESPONSE_TOKENS) for _ in range(RESPONSES)]
            ours, _ = timed(lambda prompts: list(pool.map(score, prompts)), [prompt + r for r in responses])
            rounds.append((ours, sum(timed(reference, model, prompt, r, {})[0] for r in responses)))
    report("eight responses", rounds)


def views() -> None:
    model = transformers.AutoModelForImageTextToText.from_pretrained(VISION_MODEL, dtype=torch.float32)
    processor = transformers.Idefics3ImageProcessorPil.from_pretrained(VISION_MODEL, do_image_splitting=False)
    question, first_rounds, all_rounds, worst = "What should the car do next?", [], [], 0.0
    with (
        tempfile.TemporaryDirectory() as root,
        serving(
            VISION_MODEL, "--media-root", root, "--mm-processor-kwargs", '{"do_image_splitting": false}'
        ) as (client, _),
    ):
        paths = {f"view{index}": f"{root}/{index}.jpg" for index in range(6)}

        def score(response: list[int]) -> list[float]:
            body = {"question": question, "image_paths": paths, "response_ids": response}
            return client.post("/score", json=body).raise_for_status().json()["token_logps"]

        for _ in range(ROUNDS):
            for path in paths.values():
                Image.fromarray(random.integers(0, 256, (9, 16, 3), np.uint8)).resize((800, 450)).save(path)
            responses = [random_ids(RESPONSE_TOKENS) for _ in range(RESPONSES)]
            ours = [timed(score, response) for response in responses]

            # The reference is timed without reading, preprocessing or tokenising; truestep with them.
            parts = [{"type": "image_url", "image_url": {"url": path}} for path in paths.values()]
            messages = [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
            prompt = client.post("/tokenize", json={"messages": messages}).raise_for_status().json()["tokens"]
            pixels = processor([[Image.open(Path(path)) for path in paths.values()]], return_tensors="pt")
            # Its passes all cost the same, so two stand for the eight.
            theirs = [timed(reference, model, prompt, response, dict(pixels)) for response in responses[:2]]
            one_pass = min(seconds for seconds, _ in theirs)
            first_rounds.append((ours[0][0], one_pass))
            all_rounds.append((sum(seconds for seconds, _ in ours), RESPONSES * one_pass))
            worst = max(
                worst,
                *(np.abs(np.subtract(a, b)).max() for (_, a), (_, b) in zip(ours, theirs, strict=False)),
            )
    report("first response", first_rounds)
    report("eight responses", all_rounds)
    print(f"largest difference in a log-probability: {worst:.4f}")


if __name__ == "__main__":
    {"text": text, "views": views}[sys.argv[1]]()
