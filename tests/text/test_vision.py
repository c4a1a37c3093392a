import functools
import io
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download, try_to_load_from_cache
from PIL import Image
from transformers import AutoConfig

from tests.support.vision import (
    FAMILIES,
    SMOL_VLM,
    random_image,
    reference_inputs,
    reference_processor,
    reference_rope_positions,
    save_tiny_vlm,
)
from truestep.config import Limits
from truestep.errors import CheckpointError, ConfigError, InvalidRequestError
from truestep.text.chat import image_references
from truestep.text.tokenizer import Tokenizer
from truestep.vision import pictures
from truestep.vision import prompts as vision
from truestep.vision.prompts import ImagePrompts

IMAGE = {"type": "image"}
SIZES = [(1, 1), (3, 3), (2, 150), (150, 1), (32, 32), (33, 32), (64, 65), (97, 31), (40, 200), (301, 203)]
TILE_OPTIONS = [
    {},
    {"do_image_splitting": False},
    {"do_resize": False, "resample": 2},
    {"size": {"longest_edge": 31}},
    {"size": {"longest_edge": 225}},  # more rows than there are special tokens for
    {"size": {"height": 70, "width": 20}},
]
GRID_OPTIONS = [{}, {"size": {"shortest_edge": 1, "longest_edge": 900}, "resample": 0}]


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def file(picture, format="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, format, **options)
    return buffer.getvalue()


class Model:
    def __init__(self, folder):
        self.folder = folder
        self.config = AutoConfig.from_pretrained(folder)
        self.tokenizer = Tokenizer.load(folder)
        self.prompts = self.load()
        self.id = self.config.image_token_id
        self.token = self.tokenizer.token_text(self.id)
        self.tiled = self.token == "<image>"

    def load(self, folder=None, **defaults):
        limits = Limits(max_image_pixels=1_000_000)
        return ImagePrompts.load(folder or self.folder, self.config, self.tokenizer, defaults, limits)

    def open(self, *sizes, **options):
        return [self.prompts.open(random_image(*size), options) for size in sizes]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda family: Model(save_tiny_vlm(tmp_path_factory.mktemp(family), family)))


@pytest.fixture(params=FAMILIES)
def model(request, models):
    return models(request.param)


@pytest.fixture
def tiles(models):
    return models("idefics3")


@pytest.fixture
def grid(models):
    return models("qwen3_vl")


def check_against_the_processor(model, messages, sizes, options):
    originals = [random_image(*size) for size in sizes]
    expected = reference_inputs(model.folder, messages, originals, **options)
    images = model.open(*sizes, **options)
    prompt = model.prompts.encode_chat(messages, images)
    assert prompt.ids == expected["input_ids"][0].tolist()
    positions = np.concatenate([placed.positions for placed in prompt.images])
    assert positions.tolist() == np.flatnonzero(np.array(prompt.ids) == model.id).tolist()

    inputs = [model.prompts.preprocess(image) for image in images]
    for name in inputs[0]:
        # Equal to one call on them all: padding to the largest image changes nothing.
        joined = np.concatenate([each[name] for each in inputs], axis=1 if model.tiled else 0)
        np.testing.assert_array_equal(joined, expected[name].numpy(), strict=True)
    for placed, each in zip(prompt.images, inputs, strict=True):
        if model.tiled:
            count = each["pixel_values"].shape[1] * reference_processor(model.folder).image_seq_len
        else:
            count = each["image_grid_thw"].prod() // 4
        assert len(placed.positions) == model.prompts.token_count(placed.image) == count
    if model.tiled:
        assert prompt.rope_positions is None
    else:
        expected_positions = reference_rope_positions(model.folder, expected)
        np.testing.assert_array_equal(prompt.rope_positions, expected_positions, strict=True)


def test_chats_equal_the_processors(model):
    between = [text("\n"), text("\n\n and 12 "), IMAGE, IMAGE, text(" \n"), IMAGE, text("🦩")]
    messages = [
        {"role": "system", "content": "Be brief."},
        user(IMAGE, *between, IMAGE),
        {"role": "assistant", "content": "Yes."},
        user(*between, IMAGE, IMAGE),
    ]
    for options in TILE_OPTIONS if model.tiled else GRID_OPTIONS:
        check_against_the_processor(model, messages, SIZES, options)


@pytest.mark.parametrize("splitting", [True, False])
def test_the_real_smolvlm(splitting):
    cached = try_to_load_from_cache(SMOL_VLM, "chat_template.json")
    folder = Path(cached).parent if cached else Path(snapshot_download(SMOL_VLM, allow_patterns=["*.json"]))
    messages = [user(IMAGE, text("\n"), IMAGE, text("What is this?"))]
    options = {"do_image_splitting": splitting}
    check_against_the_processor(Model(folder), messages, [(800, 450), (20, 500)], options)


def test_tile_counts_for_random_sizes(tiles):
    processor = reference_processor(tiles.folder).image_processor
    rng = np.random.default_rng(0)
    for width, height, longest in np.exp(rng.uniform(0, 5.5, (300, 3))).astype(int).tolist():
        picture = Image.new("RGB", (width, height))
        options = {"size": {"longest_edge": longest}, "do_resize": longest % 4 > 0, "resample": 0}
        try:
            count = processor(picture, **options, do_normalize=False)["pixel_values"].shape[1]
        except ValueError:
            with pytest.raises(InvalidRequestError, match="too thin"):
                tiles.prompts.open(picture, options)
        else:
            assert tiles.prompts.token_count(tiles.prompts.open(picture, options)) == count * 16


def test_text_and_ids_expand_once(model):
    sizes = [(90, 40), (30, 70)]
    images = model.open(*sizes)
    words = f"\n{model.token}\n\na\n{model.token}"
    originals = [[random_image(*size) for size in sizes]]
    (expected,) = reference_processor(model.folder)(text=[words], images=originals)["input_ids"]
    first = model.prompts.encode(words, images)
    for prompt in (
        first,
        model.prompts.expand(model.tokenizer.encode(words), images),
        model.prompts.expand(expected, images),
        model.prompts.encode(model.tokenizer.decode(expected), images),
    ):
        assert prompt.ids == expected
        np.testing.assert_array_equal(prompt.images[1].positions, first.images[1].positions)
        np.testing.assert_array_equal(prompt.rope_positions, first.rope_positions)


def test_one_embedding_a_tile_is_still_expanded_once(tiles, monkeypatch):
    monkeypatch.setattr(tiles.config, "scale_factor", 8)
    prompts = tiles.load(do_image_splitting=False)
    images = [prompts.open(random_image(9, 9))]
    ids = prompts.expand([tiles.id], images).ids
    assert len(ids) == 4
    assert prompts.expand(ids, images).ids == ids


def test_placeholders_that_do_not_fit(grid):
    images = small, large = grid.open((16, 16), (32, 16))
    for count in (0, 1, 3, 11, 13):
        with pytest.raises(InvalidRequestError, match=rf"has {count} .* 2 \(one each\) or 12 \(already"):
            grid.prompts.expand([5, *[grid.id] * count], images)
    ids = grid.prompts.expand([grid.id, 5, grid.id], images).ids
    with pytest.raises(InvalidRequestError, match="expanded for other images"):
        grid.prompts.expand(ids, [large, small])
    plain = grid.prompts.expand(ids, [])
    assert (plain.ids, plain.images, plain.rope_positions) == (ids, (), None)


def test_image_tokens_count_towards_the_limit(model):
    images, messages = model.open((90, 40)), [user(IMAGE)]
    length = len(model.prompts.encode_chat(messages, images).ids)
    assert len(model.prompts.encode_chat(messages, images, max_tokens=length).ids) == length
    with pytest.raises(InvalidRequestError, match=f"{length} tokens, .* the limit is {length - 1} tokens"):
        model.prompts.encode_chat(messages, images, max_tokens=length - 1)


def test_messages_that_do_not_fit_their_images(model):
    images = model.open((20, 20))
    for messages, given in ([user(IMAGE, text(model.token))], images), ([user(text(model.token))], []):
        with pytest.raises(InvalidRequestError, match="text may not contain"):
            model.prompts.encode_chat(messages, given)
    with pytest.raises(InvalidRequestError, match="needs an image part"):
        model.prompts.encode_chat([user(text("a"))], images)
    with pytest.raises(InvalidRequestError, match="this model takes no images"):
        model.tokenizer.encode_chat([user(IMAGE)])


def test_the_processors_template_gets_lists_of_parts(tiles, tmp_path):
    shutil.copy(tiles.folder / "preprocessor_config.json", tmp_path)
    template = "{% for m in messages %}[{{ m.content[0].type }} {{ m.content[0].text }}{{ x }}]{% endfor %}"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template + "{# image #}"}))
    messages = [{"role": "user", "content": content} for content in ("a", None, [], [text("b")])]
    prompt = tiles.load(tmp_path).encode_chat(messages, [], chat_template_kwargs={"x": 1})
    assert tiles.tokenizer.decode(prompt.ids) == "[text a1][text 1][text 1][text b1]"


def test_continuing_a_reply(model):
    messages = [user(IMAGE), {"role": "assistant", "content": "It is a"}]
    prompt = model.prompts.encode_chat(
        messages, model.open((20, 20)), add_generation_prompt=False, continue_final_message=True
    )
    assert model.tokenizer.decode(prompt.ids).endswith("It is a")


def test_a_key_names_the_pixels_and_options(tiles):
    picture, exif = random_image(30, 20), Image.Exif()
    exif[0x0112] = 6
    same = [picture, np.asarray(picture), picture.convert("RGBA"), file(picture), file(picture, "BMP")]
    same.append(file(picture.transpose(Image.Transpose.ROTATE_90), exif=exif))
    images = [tiles.prompts.open(source, {"do_resize": True}) for source in same]
    assert {(image.key, image.width, image.height) for image in images} == {(images[0].key, 30, 20)}
    assert len({tiles.prompts.preprocess(image)["pixel_values"].tobytes() for image in images}) == 1
    assert tiles.prompts.open(images[0].data).key == images[0].key

    red = Image.new("RGB", (30, 20), "red")
    others = [(red, {}), (red, {"resample": 0}), (red.resize((20, 30)), {})]
    others.append((Image.new("RGB", red.size, "blue"), {}))
    assert len({tiles.prompts.open(file(other), options).key for other, options in others}) == 4


def test_a_recent_file_is_not_decoded_again(tiles, monkeypatch):
    decoded, decode = [], pictures.decode
    monkeypatch.setattr(pictures, "decode", lambda data, limit: decoded.append(data) or decode(data, limit))
    monkeypatch.setattr(vision, "MEMO_FILES", 2)
    prompts = tiles.load()
    a, b, c = (file(random_image(4, 4, seed)) for seed in range(3))
    for data in (a, b, a, c, a, b):
        prompts.open(data)
    assert decoded == [a, b, c, b]


def test_threads_share_one(model):
    def work(index):
        image = model.prompts.open(file(random_image(20 + index % 7, 30)), {"resample": index % 3})
        ids = model.prompts.encode_chat([user(IMAGE)], [image]).ids
        return image.key, ids, model.prompts.preprocess(image)["pixel_values"].tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(20))) == list(map(work, range(20)))


def test_options_are_merged_and_canonical(grid):
    prompts = grid.load(max_pixels=900, resample=1)
    options = prompts.options({"min_pixels": 100, "resample": None})
    assert options == {"do_resize": True, "resample": 1, "size": {"longest_edge": 900, "shortest_edge": 100}}
    assert options == prompts.options({"size": {"shortest_edge": 100}})
    assert options == grid.prompts.options(json.loads(json.dumps(options)))
    check_against_the_processor(grid, [user(IMAGE)], [(8, 160)], {"do_resize": False})


@pytest.mark.parametrize(
    ("layout", "options", "error"),
    [
        ("tiles", {"max_pixels": 5}, "no option 'max_pixels'"),
        ("tiles", {"return_tensors": "pt"}, "no option 'return_tensors'"),
        ("tiles", {"do_image_splitting": "false"}, "do_image_splitting must be true or false"),
        ("tiles", {"max_image_size": {"longest_edge": 1}}, "max_image_size must be the model's own"),
        ("tiles", {"size": 64}, "size must be an object"),
        ("tiles", {"size": {"height": 64}}, "size must be an object"),
        ("tiles", {"size": {"longest_edge": 0}}, "size.longest_edge must be .* 1 to 4096"),
        ("tiles", {"size": {"height": 10**6, "width": 9}}, "size.height must be .* 1 to 4096"),
        ("tiles", {"resample": 6}, "resample must be"),
        ("grid", {"patch_size": 1}, "no option 'patch_size'"),
        ("grid", {"do_resize": 1}, "do_resize must be"),
        ("grid", {"min_pixels": 10**12}, "min_pixels must be .* 1 to 16777216"),
        ("grid", {"max_pixels": True}, "max_pixels must be"),
        ("grid", {"size": {"longest_edge": 1e3}}, "size.longest_edge must be"),
        ("grid", {"size": {"height": 8, "width": 8}}, "size must be an object"),
    ],
)
def test_bad_options(request, layout, options, error):
    model = request.getfixturevalue(layout)
    with pytest.raises(InvalidRequestError, match=error):
        model.prompts.options(options)
    with pytest.raises(ConfigError, match=f"--mm-processor-kwargs.*{error}"):
        model.load(**options)


@pytest.mark.parametrize(
    ("layout", "size", "options", "error"),
    [
        ("tiles", (5000, 1), {"do_resize": False}, "a side may have 4096"),
        ("tiles", (1, 1568), {"do_resize": False}, "too thin"),
        ("tiles", (1001, 1000), {}, "--max-image-pixels"),
        ("tiles", (1, 1), [], "must be an object"),
        ("grid", (201, 1), {}, "aspect ratio"),
        ("grid", (9, 8), {"do_resize": False}, "multiples of 8"),
    ],
)
def test_images_that_the_model_cannot_take(request, layout, size, options, error):
    with pytest.raises(InvalidRequestError, match=error):
        request.getfixturevalue(layout).prompts.open(Image.new("RGB", size), options)


def test_a_checkpoint_without_an_image_processor(tiles, tmp_path):
    with pytest.raises(CheckpointError, match="cannot load an image processor"):
        tiles.load(tmp_path)


def test_image_references():
    array = np.zeros((2, 2))
    messages = [
        {"role": "system", "content": "a"},
        user({"type": "image_url", "image_url": {"url": "a", "detail": "low"}}, text("b")),
        user({"type": "image_url", "image_url": "b"}, IMAGE | {"url": "c"}, IMAGE | {"path": "d"}),
        user(IMAGE | {"image": array, "url": None}),
    ]
    *names, last = image_references(messages)
    assert names == ["a", "b", "c", "d"]
    assert last is array


@pytest.mark.parametrize(
    "part",
    [IMAGE, IMAGE | {"url": "a", "path": "b"}, {"type": "image_url", "image_url": {}}, {"type": "video"}],
)
def test_bad_image_parts(part):
    with pytest.raises(InvalidRequestError, match=r"messages\[0\]\.content\[1\]"):
        image_references([user(text("a"), part)])


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from pathlib import Path
import numpy as np
from truestep.config import Limits
from truestep.text import tokenizer
from truestep.vision import prompts as vision, sources as media
assert not {"PIL", "aiohttp", "transformers"} & set(sys.modules)
from transformers import AutoConfig
for folder in map(Path, sys.argv[1:]):
    config = AutoConfig.from_pretrained(folder)
    prompts = vision.ImagePrompts.load(folder, config, tokenizer.Tokenizer.load(folder), {}, Limits())
    image = prompts.open(np.zeros((9, 9), np.uint8))
    assert prompts.encode_chat([{"role": "user", "content": [{"type": "image"}]}], [image]).images
    assert prompts.preprocess(image)["pixel_values"].size
"""


def test_torch_is_not_needed(models):
    folders = [models(family).folder for family in FAMILIES]
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *folders], check=True)
