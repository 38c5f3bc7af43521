"""What only the real proxy sees: offers to upgrade, raw bytes in headers, and TLS."""

import http.client
import json
import shutil
import ssl
import subprocess

import httpx
import pytest

from tests.support.client import COMPLETIONS
from tests.support.on_ray import App, Server, users_environment, wait_until

BODY = {"prompt": "Once", "seed": 1, "max_tokens": 4}
JAVA = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}


def test_whatever_http_allows_gives_the_clean_requests_result(cluster, tiny):
    with App(cluster, "connections", tiny) as app:
        expected = app.ask(BODY)["choices"]
        connection = http.client.HTTPConnection("127.0.0.1", cluster.port, timeout=60)
        for headers, body in [
            (JAVA, json.dumps(BODY).encode()),
            (JAVA, iter([b"{", json.dumps(BODY).encode()[1:]])),
            ({"X-Request-Id": "caf\xe9"}, json.dumps(BODY).encode()),
            ({"Expect": "100-continue"}, json.dumps(BODY).encode()),
        ]:
            connection.request("POST", f"/connections{COMPLETIONS}", body, headers)
            assert json.load(connection.getresponse())["choices"] == expected
        connection.request("HEAD", "/connections/health")
        reply = connection.getresponse()
        assert (reply.status, reply.read()) == (200, b"")
        connection.close()


def certificate(folder, name):
    """A file with a key and its self-signed certificate."""
    path = folder / f"{name}.pem"
    subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "-", *subject]
    path.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    return path


@pytest.mark.long
def test_tls_with_a_clients_certificate_and_a_renewed_one(tiny, tmp_path):
    first, renewed, client = (certificate(tmp_path, name) for name in ("first", "renewed", "client"))
    served = shutil.copy(first, tmp_path / "served.pem")

    def answers(trusted, own):
        context = ssl.create_default_context(cafile=trusted)
        if own:
            context.load_cert_chain(own)
        try:
            return httpx.post(server.url + COMPLETIONS, json=BODY, verify=context, trust_env=False).is_success
        except httpx.TransportError:
            return False

    flags = ["--ssl-certfile", served, "--ssl-ca-certs", client, "--ssl-cert-reqs", 2, "--enable-ssl-refresh"]
    with Server(tmp_path, tiny, "--port", 0, *flags, env=users_environment()).ready() as server:
        assert server.url.startswith("https://")
        assert answers(first, client)
        assert not answers(first, None)
        assert not answers(first, renewed)
        shutil.copy(renewed, served)
        wait_until(lambda: answers(renewed, client), "the new certificate is in use")
