"""Vision-language models against transformers, and the encoder's slices."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.models.harness import VOCAB, Chunk, LoadedModel
from tests.support import vision
from tests.support.vision import FAMILIES, SMOL_VLM, preprocess, random_image, save_tiny_vlm, save_vlm_lora
from truestep.backends.batch import NO_ADAPTER
from truestep.backends.native.backend import NativeBackend
from truestep.backends.native.program import NativeProgram
from truestep.checkpoints.adapters import load_adapter
from truestep.checkpoints.checkpoint import Checkpoint
from truestep.errors import InvalidRequestError
from truestep.vision.tower import MOST_ROWS, VisionEncoder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SIZES = [(70, 45), (8, 33), (24, 24), (100, 130)]
IMAGES = [random_image(*size, seed=seed) for seed, size in enumerate(SIZES)]
TEXT = {"type": "text", "text": "What differs?"}
CHAT = [{"role": "user", "content": [{"type": "image"}, TEXT, {"type": "image"}, TEXT]}]
REPLY = [5, 60, 200]
assert_close = functools.partial(assert_allclose, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda family: save_tiny_vlm(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def native():
    made = NativeBackend(threads=2)
    yield made
    made.close()


def finish(slices):
    while True:
        try:
            next(slices)
        except StopIteration as stop:
            return stop.value


def encode(backend, folder, images):
    return finish(VisionEncoder(LoadedModel(backend, folder).tower, backend).encode(images, NO_ADAPTER))


def check_scores(backend, folder, adapter=None):
    inputs = vision.reference_inputs(folder, CHAT, IMAGES[:2])
    model, slot = LoadedModel(backend, folder), NO_ADAPTER if adapter is None else 1
    if adapter is not None:
        backend.set_adapter(slot, load_adapter(str(adapter), model.sites, max_rank=16).changes)
    encoder = VisionEncoder(model.tower, backend)
    assert encoder.width == model.decoder.image_width
    ids, positions = inputs["input_ids"][0].tolist() + REPLY, vision.reference_rope_positions(folder, inputs)
    later = positions.max() + 1 + np.arange(len(REPLY), dtype=np.int32)[:, None].repeat(3, axis=1)
    image_token = Checkpoint.open(str(folder)).config.image_token_id
    got = model.logprobs(
        Chunk(ids, adapter=slot),
        rope_positions=np.vstack([positions, later]),
        embedded_rows=np.flatnonzero(np.equal(ids, image_token)).astype(np.int32),
        embeddings=np.vstack(finish(encoder.encode([preprocess(folder, x) for x in IMAGES[:2]], slot))),
    )
    assert_close(got, vision.reference_logprobs(folder, inputs, REPLY, adapter)[:, :VOCAB])


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_equal_transformers(backend, tiny, family):
    folder = tiny(family)
    images = [preprocess(folder, image) for image in IMAGES]
    expected = vision.reference_embeddings(folder, images)
    for ours, theirs in zip(encode(backend, folder, images), expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("family", [*FAMILIES, "qwen2_vl", "qwen3_vl_moe"])
def test_scores_equal_transformers(backend, tiny, family):
    check_scores(backend, tiny(family))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        (
            "idefics3",
            {"tie_word_embeddings": True, "vision_config": {"hidden_act": "relu", "layer_norm_eps": 0.1}},
        ),
        (
            "qwen2_5_vl",
            {"text_config": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}},
        ),
        ("qwen2_5_vl", {"tie_word_embeddings": True, "vision_config": {"spatial_merge_size": 3}}),
        ("qwen3_vl", {"text_config": {"attention_bias": True}, "vision_config": {"temporal_patch_size": 1}}),
        ("qwen3_vl", {"vision_config": {"rope_parameters": {"rope_type": "axial", "rope_theta": 9.0}}}),
    ],
)
def test_config_options(native, tmp_path, family, config):
    check_scores(native, save_tiny_vlm(tmp_path, family, **config))


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_an_adapter_on_every_layer_equals_peft(backend, tiny, tmp_path, family):
    check_scores(backend, tiny(family), save_vlm_lora(tiny(family), tmp_path))


@pytest.mark.parametrize(("family", "target"), [("smolvlm", "patch_embedding"), ("qwen3_vl", "proj")])
def test_an_adapter_on_the_convolution_equals_peft(native, tiny, tmp_path, family, target):
    check_scores(native, tiny(family), save_vlm_lora(tiny(family), tmp_path, target_modules=[target]))


@pytest.mark.parametrize("family", ["smolvlm", "idefics3"])
def test_padding_equals_transformers(backend, tiny, family):
    image = preprocess(tiny(family), IMAGES[0])
    for tile, (height, width) in {1: (32, 17), 2: (9, 22), 4: (1, 1), 6: (0, 0)}.items():
        for array in (image["pixel_values"], image["pixel_attention_mask"]):
            array[0, tile, ..., height:, :] = array[0, tile, ..., width:] = 0
    assert_close(encode(backend, tiny(family), [image]), vision.reference_embeddings(tiny(family), [image]))


@pytest.mark.parametrize("edge", [16, 48])
def test_tiles_of_another_size_equal_transformers(native, tiny, edge):
    folder = tiny("idefics3")
    images = [preprocess(folder, IMAGES[0], max_image_size={"longest_edge": edge})]
    assert_close(encode(native, folder, images), vision.reference_embeddings(folder, images))


@pytest.mark.parametrize(
    ("family", "options"),
    [("idefics3", {"max_image_size": {"longest_edge": 12}}), ("qwen3_vl", {"patch_size": 2})],
)
def test_patches_that_do_not_fit_are_refused(native, tiny, family, options):
    with pytest.raises(InvalidRequestError, match=next(iter(options))):
        encode(native, tiny(family), [preprocess(tiny(family), IMAGES[0], **options)])


@pytest.mark.parametrize("family", FAMILIES)
def test_slices_are_bounded_and_leave_the_bits_alone(native, tiny, monkeypatch, family):
    encoder = VisionEncoder(LoadedModel(native, tiny(family)).tower, native)
    images = [preprocess(tiny(family), image) for image in IMAGES]
    alone = [finish(encoder.encode([image], NO_ADAPTER))[0] for image in images]
    for ours, theirs in zip(finish(encoder.encode(images * 5, NO_ADAPTER)), alone * 5, strict=True):
        assert_array_equal(ours, theirs)

    rows, run = [], NativeProgram.run
    monkeypatch.setattr(NativeProgram, "run", lambda self, x: rows.append(len(x.token_ids)) or run(self, x))
    assert len(list(encoder.encode(images * 5, NO_ADAPTER))) == len(rows)
    assert MOST_ROWS / 2 <= max(rows) <= MOST_ROWS


def test_only_full_attention_takes_a_large_image_whole(native, tiny, monkeypatch):
    tower = LoadedModel(native, tiny("qwen2_5_vl")).tower
    encoder, images = VisionEncoder(tower, native), [preprocess(tiny("qwen2_5_vl"), IMAGES[3])]
    (whole,) = finish(encoder.encode(images, NO_ADAPTER))
    rows, run = [], NativeProgram.run
    monkeypatch.setattr(NativeProgram, "run", lambda self, x: rows.append(len(x.token_ids)) or run(self, x))
    monkeypatch.setattr("truestep.vision.tower.ENOUGH_ROWS", 16)
    assert_array_equal(finish(encoder.encode(images, NO_ADAPTER))[0], whole)
    full = sum(not (stage.windowed or stage.row_wise) for stage in tower.stages)
    assert rows.count(len(images[0]["pixel_values"])) == full


def test_a_real_model_equals_transformers(native):
    image, options = random_image(80, 45).resize((800, 450)), {"do_image_splitting": False}
    chat = [{"role": "user", "content": [{"type": "image"}, TEXT]}]
    inputs = vision.reference_inputs(SMOL_VLM, chat, [image], **options)
    model, ids = LoadedModel(native, SMOL_VLM), inputs["input_ids"][0].tolist()
    slices = VisionEncoder(model.tower, native).encode([preprocess(SMOL_VLM, image, **options)], NO_ADAPTER)
    rows = np.flatnonzero(np.equal(ids, Checkpoint.open(SMOL_VLM).config.image_token_id)).astype(np.int32)
    got = model.logprobs(Chunk(ids), embedded_rows=rows, embeddings=finish(slices)[0])
    assert_allclose(got, vision.reference_logprobs(SMOL_VLM, inputs)[:, :VOCAB], atol=2e-3)
