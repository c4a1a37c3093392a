"""The same work on one rank and on several."""

import numpy as np
from numpy.testing import assert_allclose

from tests.models.harness import Chunk, LoadedModel, random_ids
from tests.models.test_vision import finish
from tests.support.vision import preprocess, random_image
from truestep.backends.batch import NO_ADAPTER
from truestep.backends.eager.backend import EagerBackend
from truestep.checkpoints.adapters import load_adapter
from truestep.vision.tower import VisionEncoder

IDS = random_ids(24)


def load(backend, folder, adapter, quantization=None):
    model = LoadedModel(backend, folder, quantization=quantization)
    encoder = model.tower and VisionEncoder(model.tower, backend)
    backend.set_adapter(0, load_adapter(str(adapter), model.sites, max_rank=16).changes if adapter else {})
    return model, encoder


def text_scores(backend, folder, adapter=None, quantization=None):
    """A step that reads nothing out, then prompts and decoding rows, with and without the adapter."""
    model, _ = load(backend, folder, adapter, quantization)
    model.logprobs(Chunk(IDS[:5]), readout_rows=[])
    prompts = model.logprobs(Chunk(IDS[5:-1], 5), Chunk(IDS[:-1], sequence=1, adapter=0))
    last = len(IDS) - 1
    steps = model.logprobs(Chunk(IDS[-1:], last), Chunk(IDS[-1:], last, sequence=1, adapter=0))
    assert adapter is None or np.abs(steps[0] - steps[1]).max() > 0.01
    return np.vstack([prompts, steps])


def image_scores(backend, folder, adapter):
    model, encoder = load(backend, folder, adapter)
    image = preprocess(folder, random_image(40, 25))
    if "pixel_attention_mask" in image:  # a tile with padding runs each layer as three programs
        image["pixel_values"][0, 1, ..., 17:] = image["pixel_attention_mask"][0, 1, ..., 17:] = 0
    results = []
    for slot in (NO_ADAPTER, 0):
        (embeddings,) = finish(encoder.encode([image], slot))
        rows = np.arange(2, 10, dtype=np.int32)
        scores = model.logprobs(Chunk(IDS, adapter=slot), embedded_rows=rows, embeddings=embeddings[:8])
        results.append(np.concatenate([embeddings.ravel(), scores.ravel()]))
    assert np.abs(results[0] - results[1]).max() > 0.01
    return np.array(results)


def assert_matches_one_rank(backend, scores, *arguments):
    assert_allclose(scores(backend, *arguments), scores(EagerBackend(1), *arguments), atol=1e-3, rtol=0)
