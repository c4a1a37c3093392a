import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.server.pictures import CHAT, RESPONSE, asking, data_url, file_of
from tests.support.server import eventually, serving
from tests.support.vision import random_image
from truestep.config import Limits

PHOTO = file_of(random_image(30, 20))


class Host(ThreadingHTTPServer):
    """Serves PHOTO on loopback. `/held` waits for `release`, and `/to/URL` redirects."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.domain = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.domain}"
        self.release = threading.Event()
        self.asked = []

    def handle_error(self, request, address):
        """A client that gave up is expected."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.path == "/held":
            self.server.release.wait(120)
        moved = self.path.startswith("/to/")
        self.send_response(302 if moved else 200)
        if moved:
            self.send_header("Location", self.path.removeprefix("/to/"))
        self.end_headers()
        self.wfile.write(PHOTO)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def hosts():
    with Host() as listed, Host() as unlisted:
        for host in (listed, unlisted):
            threading.Thread(target=host.serve_forever, args=(0.05,), daemon=True).start()
        yield listed, unlisted
        for host in (listed, unlisted):
            host.release.set()
            host.shutdown()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media") / "root"
    folder.mkdir()
    for path in (folder / "photo.png", folder.parent / "outside.png"):
        path.write_bytes(PHOTO)
    (folder / "link.png").symlink_to(folder.parent / "outside.png")
    return folder


@pytest.fixture(scope="module")
def permissive(vlm, root, hosts):
    policy = {"media_root": str(root), "allowed_media_domains": [hosts[0].domain], "media_timeout": 120}
    with serving(vlm, **policy, limits=Limits(max_waiting_calls=51)) as served:
        yield served


def bodies(image):
    return {
        CHAT: {"messages": asking(image), "max_tokens": 1},
        "/tokenize": {"messages": asking(image)},
        "/v1/logprobs": {"messages": asking(image), "responses": [RESPONSE]},
        "/generate": {"text": "<image>", "image_data": image, "sampling_params": {"max_new_tokens": 1}},
        "/score": {"question": "Why?", "image_paths": {"front": image}, "response_ids": RESPONSE},
    }


def assert_refused(api, image, words):
    for path, body in bodies(image).items():
        reply = api.http.post(path, json=body)
        assert reply.status_code == 400 and words in reply.text, (path, reply.text)


def test_by_default_files_and_urls_are_refused(seeing, root, hosts):
    assert_refused(seeing, str(root / "photo.png"), "--media-root")
    assert_refused(seeing, (root / "photo.png").as_uri(), "--media-root")
    assert_refused(seeing, f"{hosts[1].url}/photo", "--allowed-media-domains")
    assert hosts[1].asked == []


def test_every_allowed_source_gives_the_same_scores(permissive, root, hosts):
    url = f"{hosts[0].url}/photo"
    files = ["photo.png", str(root / "photo.png"), (root / "photo.png").as_uri()]
    results = [
        permissive.post("/v1/logprobs", **bodies(image)["/v1/logprobs"])["data"]
        for image in (data_url(PHOTO), *files, url, f"{hosts[0].url}/to/{url}")
    ]
    assert results == [results[0]] * 6
    for image in ("photo.png", url):
        for path, body in bodies(image).items():
            permissive.post(path, **body)


def test_files_must_be_below_the_root(permissive, root):
    for path in ("../outside.png", str(root.parent / "outside.png"), "link.png"):
        assert_refused(permissive, path, "--media-root")
    assert_refused(permissive, "none.png", "none.png")


def test_urls_and_their_redirects_must_be_on_listed_hosts(permissive, hosts):
    listed, unlisted = hosts
    for url in (f"{unlisted.url}/photo", f"{listed.url}/to/{unlisted.url}/photo"):
        assert_refused(permissive, url, "--allowed-media-domains")
    assert unlisted.asked == []


def test_a_fetch_has_a_deadline(vlm, hosts):
    hosts[0].release.clear()
    with serving(vlm, allowed_media_domains=[hosts[0].domain], media_timeout=0.05) as api:
        assert "--media-timeout" in api.refusal(CHAT, messages=asking(f"{hosts[0].url}/held"))["message"]


def test_stalled_fetches_hold_up_only_each_other(permissive, hosts):
    api, host = permissive, hosts[0]
    threads = api.server.config.app.threads
    held = bodies(f"{host.url}/held")[CHAT]
    host.release.clear()
    with ThreadPoolExecutor(51) as pool:
        try:
            calls = [pool.submit(api.post, CHAT, **held) for _ in range(50)]
            eventually(lambda: threads.waiting == 50)
            api.post(CHAT, **bodies(data_url(PHOTO))[CHAT])
            calls.append(pool.submit(api.post, CHAT, **held))
            eventually(lambda: threads.waiting == 51)
            assert "--max-waiting-calls" in api.refusal(CHAT, 429, **held)["message"]
            api.post(CHAT, messages=asking(), max_tokens=1)
            api.complete("Hi", max_tokens=1)
            assert not any(call.done() for call in calls)
        finally:
            host.release.set()
        assert all(call.result()["choices"] for call in calls)
