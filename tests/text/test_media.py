import asyncio
import base64
import contextlib
import io
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest
from PIL import Image

from truestep.errors import ConfigError, InvalidRequestError
from truestep.vision.sources import MediaSources

DATA = bytes(range(256))
BASE64 = base64.b64encode(DATA).decode()


def sources(root=None, domains=(), max_bytes=1000, timeout=30, **options):
    return MediaSources(root, domains, max_bytes, timeout, **options)


def refusal(media, reference, match=None):
    with pytest.raises(InvalidRequestError, match=match) as caught:
        media.read(reference)
    return str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{BASE64}",
        f"DATA:;BASE64,{quote(BASE64, safe='')}",
        f"data:image/png;base64,{base64.encodebytes(DATA).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(DATA).decode().rstrip('=')}",
        f"data:image/png,{quote(DATA)}",
    ],
    ids=["plain", "escaped", "wrapped", "url-safe", "percent"],
)
def test_data_urls(url):
    assert sources(max_bytes=256).read(url) == DATA
    refusal(sources(max_bytes=255), url, "--max-image-bytes, which is 255")


@pytest.mark.parametrize(
    ("reference", "error"),
    [
        ("", "must be given as"),
        (7, "must be given as"),
        ("data:image/png;base64", "must look like"),
        ("data:;base64,a*bc", "not valid base64"),
        ("data:;base64,\udc00é", "not valid base64"),
        ("ftp://127.0.0.1/a.png", "not ftp"),
        ("a.png", "--media-root"),
        ("file:///a.png", "--media-root"),
        ("file://elsewhere/a.png", "file URL must look like"),
        ("http://[", "not valid|--allowed-media-domains"),
        ("http://\udc00", "not valid"),
    ],
)
def test_bad_references(reference, error):
    refusal(sources(), reference, error)


def test_bare_base64_is_told_from_a_path(root):
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "JPEG")
    text = base64.b64encode(file.getvalue()).decode()
    (root / "sub/cats").write_bytes(DATA)
    assert text.startswith("/")
    assert sources(root).read(text, allow_bare_base64=True) == file.getvalue()
    assert sources(root).read("sub/cats", allow_bare_base64=True) == DATA
    refusal(sources(root), text, "--media-root")


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "media"
    (root / "sub").mkdir(parents=True)
    (root / "sub/a b.png").write_bytes(DATA)
    (root / "inside").symlink_to("sub/a b.png")
    (tmp_path / "media-private").mkdir()
    (tmp_path / "media-private/there").write_bytes(b"private")
    (root / "out").symlink_to(tmp_path / "media-private")
    (root / "loop").symlink_to("loop")
    (tmp_path / "alias").symlink_to(root)
    os.mkfifo(root / "pipe")
    return root


def test_files_below_the_root(root):
    file = root / "sub/a b.png"
    for media in (sources(root), sources(root.parent / "alias")):
        for name in ("sub/a b.png", "inside", "sub/../inside", str(file), file.as_uri()):
            assert media.read(name) == DATA
    refusal(sources(root, max_bytes=255), "inside", "--max-image-bytes")


@pytest.mark.parametrize(
    "folder", ["../media-private", "out", "{}-private", "file://{}/%2e%2e/media-private"]
)
def test_a_file_outside_gets_one_answer_whether_or_not_it_exists(root, folder):
    there, absent = (
        refusal(sources(root), f"{folder.format(root)}/{name}", "outside --media-root")
        for name in ("there", "absent")
    )
    assert there.replace("there", "absent") == absent


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("absent", "No such file"),
        ("pipe", "not a regular file"),
        ("sub", "not a regular file"),
        (".", "not a regular file"),
        ("loop", "cannot read"),
        ("loop/../out/there", "cannot read|outside"),
        ("a\0b", "not a valid path"),
        ("\ud800", "not a valid path"),
        pytest.param("a" * 5000, "too long", id="long"),
    ],
)
def test_paths_that_are_not_files(root, name, error):
    refusal(sources(root), name, error)


def test_any_path(root, monkeypatch):
    monkeypatch.chdir(root / "sub")
    assert sources(any_path=True).read("a b.png") == DATA
    assert sources(root, any_path=True).read("out/there") == b"private"
    refusal(sources(any_path=True), "../pipe", "not a regular file")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        route, _, argument = self.path[1:].partition("?")
        ok = b"HTTP/1.0 200 OK\r\n"
        start, repeated = {
            "image": (ok + b"\r\n" + DATA, b""),
            "to": (f"HTTP/1.0 302 Found\r\nLocation: {unquote(argument) or '/to'}\r\n\r\n".encode(), b""),
            "absent": (b"HTTP/1.0 404 Not Found\r\n\r\n", b""),
            "large": (ok + b"Content-Length: 1001\r\n\r\n", b""),
            "short": (ok + b"Content-Length: 300\r\n\r\n" + DATA, b""),
            "gzip": (ok + b"Content-Encoding: gzip\r\n\r\n", b""),
            "silent": (b"", b""),
            "endless": (ok + b"\r\n", DATA),
            "slow-body": (ok + b"\r\n", b"a"),
            "slow-headers": (ok + b"Name: ", b"a"),
        }[route]
        with contextlib.suppress(OSError):
            self.wfile.write(start)
            while repeated:
                self.wfile.write(repeated)
                time.sleep(0.01)
        self.server.finished.set()


@contextlib.contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.finished = [], threading.Event()
        server.domain = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.domain}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server():
    with serving() as server:
        yield server


def test_listed_hosts(server):
    assert sources(domains=["127.0.0.1"]).read(f"{server.url}/image") == DATA

    async def inside_a_loop():
        return sources(domains=[server.domain], max_bytes=256).read(f"{server.url}/to?/image")

    assert asyncio.run(inside_a_loop()) == DATA


def test_a_signed_url_keeps_its_escapes(server):
    media = sources(domains=[server.domain])
    assert media.read(f"{server.url}/image?a%2Fb%7e=%3D é#part") == DATA
    assert server.paths == ["/image?a%2Fb%7e=%3D%20%C3%A9"]


def test_other_hosts_and_ports_are_never_called(server):
    refusal(sources(), f"{server.url}/image", "--allowed-media-domains")
    refusal(sources(domains=["localhost", "0.0.1"]), f"http://localhost@{server.domain}/image", "not in --")
    assert not server.paths
    with serving() as other:
        media = sources(domains=[server.domain])
        refusal(media, f"{other.url}/image", "--allowed-media-domains")
        refusal(media, f"{server.url}/to?{other.url}/image", "redirect .* --allowed-media-domains")
        assert not other.paths
        both = sources(domains=[server.domain, other.domain])
        assert both.read(f"{server.url}/to?{other.url}/image") == DATA


@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("absent", "status 404"),
        ("to", "redirects more than 5 times"),
        ("to?file:///a.png", "must be http or https"),
        ("large", "--max-image-bytes"),
        ("endless", "--max-image-bytes"),
        ("short", "could not be fetched"),
        ("silent", "could not be fetched"),
        ("gzip", "Content-Encoding"),
    ],
)
def test_bad_answers(server, path, error):
    refusal(sources(domains=[server.domain]), f"{server.url}/{path}", error)


@pytest.mark.parametrize("path", ["slow-body", "slow-headers"])
def test_a_trickle_does_not_stretch_the_deadline(server, path):
    media = sources(domains=[server.domain], max_bytes=10**9, timeout=0.3)
    refusal(media, f"{server.url}/{path}", "--media-timeout, which is 0.3 s")
    assert not server.paths or server.finished.wait(30), "the connection was left open"


def test_bad_settings(tmp_path):
    with pytest.raises(ConfigError, match="--media-root"):
        sources(tmp_path / "absent")
    with pytest.raises(ConfigError, match="--media-timeout"):
        sources(timeout=0)
    for domain in ("*", "", "https://example.test", "example.test/a"):
        with pytest.raises(ConfigError, match="--allowed-media-domains"):
            sources(domains=[domain])
