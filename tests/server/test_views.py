import numpy as np
import pytest

from tests.server.pictures import QUESTION, RESPONSE, expected
from tests.support.server import serving
from tests.support.vision import random_image
from truestep import Client
from truestep.errors import InvalidRequestError
from truestep.server.dialects.scoring import choose_views
from truestep.server.settings import ServerSettings

VIEWS = {name: random_image(40, 24, seed) for seed, name in enumerate(("back", "left", "front"))}
PATHS = {name: f"{name}.png" for name in VIEWS}
BODY = {"question": QUESTION, "image_paths": PATHS, "response_ids": RESPONSE}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("views")
    for name, image in VIEWS.items():
        image.save(folder / PATHS[name])
    return str(folder)


@pytest.fixture(scope="module")
def teacher(vlm, root):
    views = {"view_order": "front,left,back", "num_views": 2}
    with serving(vlm, media_root=root, api_key="key", max_model_len=256, max_body_size=4096, **views) as api:
        yield api


def assert_matches(reply, vlm, names):
    ids, logprobs = expected(vlm, [VIEWS[name] for name in names])
    assert list(reply) == ["token_logps", "prompt_tokens", "response_tokens"]
    assert (reply["prompt_tokens"], reply["response_tokens"]) == (len(ids), 4)
    np.testing.assert_allclose(reply["token_logps"], logprobs[-4:], atol=0.02)


def plain_error(reply, status=400):
    assert reply.status_code == status, reply.text
    [(name, message)] = reply.json().items()
    assert name == "error" and isinstance(message, str)
    return message


def test_the_first_views_of_the_order_are_scored(teacher, vlm):
    reply = teacher.post("/score", **BODY)
    assert_matches(reply, vlm, ["front", "left"])
    unused = {"back": "none.png", "top": "none.png"}
    assert teacher.post("/score", **BODY | {"image_paths": PATHS | unused}) == reply
    health = teacher.http.get("/health").json()
    assert (health["num_views"], health["view_order"]) == (2, ["front", "left", "back"])


def test_without_an_order_the_request_s_holds(vlm, root):
    with serving(vlm, media_root=root) as api:
        assert_matches(api.post("/score", **BODY), vlm, list(VIEWS))


@pytest.mark.parametrize(
    ("order", "count", "given", "outcome"),
    [
        (None, 2, "cab", ["c", "a"]),
        ("a, b", None, "ba", ["a", "b"]),
        ("a,b", 1, "a", ["a"]),
        (None, None, "", "too few views"),
        (None, 3, "ab", "too few views.*--num-views is 3"),
        ("a,b,c", None, "ac", r"too few views.*lacks \['b'\]"),
        ("a,b,c", 2, "ac", r"too few views.*lacks \['b'\]"),
        ("a,b", None, "abc", r"--view-order does not name: \['c'\]"),
    ],
)
def test_no_view_is_dropped_or_replaced_unasked(order, count, given, outcome):
    arguments = dict.fromkeys(given, "path"), ServerSettings(view_order=order, num_views=count)
    if isinstance(outcome, list):
        assert choose_views(*arguments) == outcome
    else:
        with pytest.raises(InvalidRequestError, match=outcome):
            choose_views(*arguments)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"image_paths": {"front": "front.png"}}, "too few views"),
        ({"image_paths": PATHS | {"left": "none.png"}}, "'none.png': No such file"),
        ({"image_paths": PATHS | {"left": "../left.png"}}, "--media-root"),
        ({"image_paths": ["front.png"]}, "image_paths"),
        ({"response_ids": []}, "response_ids is empty"),
        ({"response_ids": [10**6]}, "response_ids has the token id 1000000, outside the vocabulary"),
        ({"response_ids": [-1]}, "response_ids has the token id -1"),
        ({"response_ids": ["a"]}, "response_ids"),
        ({"question": "why " * 300}, "256"),
        ({"question": None}, "question"),
        ({"temperature": 2}, "temperature"),
    ],
)
def test_a_bad_request_says_why_in_plain_text(teacher, change, words):
    assert words in plain_error(teacher.http.post("/score", json=BODY | change))


def test_overflow_gives_the_counts(teacher):
    room = 256 - teacher.post("/score", **BODY)["prompt_tokens"]
    assert len(teacher.post("/score", **BODY | {"response_ids": [500] * room})["token_logps"]) == room
    message = plain_error(teacher.http.post("/score", json=BODY | {"response_ids": [500] * (room + 1)}))
    assert "257 in all" in message and "256" in message


def test_errors_from_before_the_route_are_plain_too(teacher):
    post, json = teacher.http.post, {"Content-Type": "application/json"}
    assert "JSON" in plain_error(post("/score", content="{", headers=json))
    assert "key" in plain_error(post("/score", json=BODY, headers={"Authorization": ""}), 401)
    assert "--max-body-size" in plain_error(post("/score", content=" " * 5000, headers=json), 413)
    plain_error(teacher.http.get("/score"), 405)


def test_a_text_model_says_that_it_takes_no_images(api):
    assert "takes no images" in plain_error(api.http.post("/score", json=BODY))


def test_a_bad_view_is_named_by_its_place_in_the_prompt(teacher):
    reply = teacher.http.post("/score", json=BODY | {"image_paths": PATHS | {"left": "absent.png"}})
    assert plain_error(reply).startswith("view 1 ('left'): cannot read the image file")


def test_a_client_scores_views(teacher, vlm):
    with Client(teacher.url, api_key="key") as client:
        assert_matches(client.score_views(QUESTION, PATHS, RESPONSE), vlm, ["front", "left"])
        with pytest.raises(InvalidRequestError, match="view 0"):
            client.score_views(QUESTION, PATHS | {"front": "absent.png"}, RESPONSE)
