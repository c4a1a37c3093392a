"""Embedding over HTTP against `SentenceTransformer.encode` in this process, in turn and in one run.

python benchmarks/embeddings.py [--texts N] [--rounds N] [FLAGS OF truestep serve]
"""

import argparse
import base64
import random
import statistics
import time
from collections.abc import Callable

import numpy as np
from sentence_transformers import SentenceTransformer
from serving import serving

WORDS = """
the a of to and in that was for on with as at by from they we this have had not but what all were when there
can said each which their time will about many then them these some would make like into more write water
people number first long little very after called where most know through back much before good new sentence
great think help line differ turn cause mean move right old same tell small large spell even land here must
high such follow change light kind house picture again animal point mother world near build earth father
harbour ferry mountain library engine measure weather garden question thousand language market winter
history, however. yesterday, unusually afterwards. photosynthesis tokenizer
""".split()  # noqa: SIM905


def make_texts(count: int, seed: int) -> list[str]:
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=generator.randint(10, 90))) for _ in range(count)]


def timed(embed: Callable[[list[str]], np.ndarray], texts: list[str]) -> tuple[float, np.ndarray]:
    time.sleep(0.3)  # until the other side's threads have stopped spinning
    started = time.perf_counter()
    vectors = embed(texts)
    return len(texts) / (time.perf_counter() - started), vectors / np.linalg.norm(vectors, axis=1)[:, None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--texts", type=int, default=256, help="of 10 to 90 words, in one call")
    parser.add_argument("--rounds", type=int, default=5)
    args, flags = parser.parse_known_args()
    reference = SentenceTransformer(args.model, device="cpu")
    with serving(args.model, *flags) as (client, _):

        def over_http(texts: list[str]) -> np.ndarray:
            reply = client.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"})
            items = reply.raise_for_status().json()["data"]
            return np.stack([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items])

        sides = {"ours": over_http, "theirs": reference.encode}
        for embed in sides.values():
            embed(make_texts(min(args.texts, 32), seed=-1))
        rounds, cosine = [], 1.0
        for turn in range(args.rounds):
            texts = make_texts(args.texts, seed=turn + 2)
            runs = {name: timed(sides[name], texts) for name in sorted(sides, reverse=bool(turn % 2))}
            rounds.append((runs["ours"][0], runs["theirs"][0]))
            cosine = min(cosine, (runs["ours"][1] * runs["theirs"][1]).sum(axis=1).min())
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    ratios = [ours / theirs for ours, theirs in rounds]
    print(
        f"truestep {ours:.0f} texts/s, sentence-transformers {theirs:.0f} texts/s, "
        f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f}), "
        f"lowest cosine {cosine:.6f}"
    )


if __name__ == "__main__":
    main()
