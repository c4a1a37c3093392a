"""The request log, and TLS."""

import logging
import re
import ssl
import subprocess

import httpx
import pytest

from tests.support.server import ENDLESS, eventually, serving
from truestep.errors import ConfigError
from truestep.server.settings import ServerSettings
from truestep.tools.cli.main import main


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "truestep.server.middleware")

    def lines_up_to(text):
        eventually(lambda: text in caplog.text)
        return [record.getMessage() for record in caplog.records if record.name.endswith("middleware")]

    return lines_up_to


def test_a_request_is_one_line_without_its_content(api, lines):
    api.http.get("/health")
    api.http.get("/metrics")
    headers = {"x-request-id": "mine", "Authorization": "Bearer secret"}
    reply = api.http.post(
        "/v1/completions?secret", json={"prompt": "secret", "max_tokens": 1}, headers=headers
    )
    api.refusal("/v1/completions", prompt="secret", top_k="secret")
    api.http.get("/none%0Aforged%1b[2J")
    *_, served, refused, missing = lines("/none")
    counts = r"model=tiny prompt_tokens=1 output_tokens=1 cached_tokens=\d"
    size = len(reply.content)
    assert re.fullmatch(rf"127.0.0.1 POST /v1/completions 200 [\d.]+s {size}B id=mine {counts}", served)
    assert refused.endswith(" field=top_k error=invalid_request") and "secret" not in refused
    assert missing.startswith("127.0.0.1 GET /none%0Aforged%1B%5B2J 404 ")
    assert not [line for line in lines("/none") if "/health" in line or "/metrics" in line]


def test_a_client_that_leaves_is_logged(api, lines):
    with api.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}):
        pass
    assert " 200 " in lines("unfinished")[-1]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """Self-signed, so it is also its own authority, and serves as a client's."""
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem "
        "-days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return {"ssl_certfile": str(folder / "cert.pem"), "ssl_keyfile": str(folder / "key.pem")}


def test_tls_with_clients_certificates(tiny_model, certificate, capsys):
    authority = certificate["ssl_certfile"]
    with serving(tiny_model, **certificate, ssl_ca_certs=authority, ssl_cert_reqs=2) as api:
        url = f"https://127.0.0.1:{httpx.URL(api.url).port}"
        context = ssl.create_default_context(cafile=authority)
        for stranger in (url, url.replace("https", "http")):
            with pytest.raises(httpx.TransportError):
                httpx.get(f"{stranger}/health", verify=context)
        context.load_cert_chain(*certificate.values())
        assert httpx.get(f"{url}/health", verify=context).json()["ok"]
        assert main(["chat", "--url", url]) == 1 and "SSL_CERT_FILE" in capsys.readouterr().err


def test_a_key_with_a_passphrase_is_refused_and_not_prompted_for(certificate, tmp_path):
    locked = str(tmp_path / "locked.pem")
    command = ["openssl", "pkey", "-in", certificate["ssl_keyfile"], "-aes128", "-passout", "pass:abcd"]
    subprocess.run([*command, "-out", locked], check=True)
    with pytest.raises(ConfigError, match="passphrase"):
        ServerSettings(**certificate | {"ssl_keyfile": locked})
