"""Downloads, against a stand-in hub on loopback."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import safetensors.numpy

from seriatim.workers.loader.files import tensor_digests

FETCH = """
import sys
from seriatim.workers.config.source import ModelSource
source = ModelSource("org/tiny", "v1", sys.argv[1]).pinned()
print(source.revision, source.find("absent.json"), *(path.name for path in source.weight_files()))
"""
COMMIT = "c" * 40


@pytest.fixture
def hub(checkpoint):
    files = {path.name: path.read_bytes() for path in checkpoint("qwen2").iterdir()}
    files |= {"model.safetensors": b"a second copy", "consolidated.safetensors": b"a third"}
    calls = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            *_, revision, name = self.path.split("/")
            calls.append((self.command, name))
            content = files.get(name) if revision in ("v1", COMMIT) else None
            self.send_response(404 if content is None else 200)
            self.send_header("Content-Length", str(len(content or b"")))
            if content is not None:
                self.send_header("X-Repo-Commit", COMMIT)
                self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD() or b"")

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.calls = calls
        server.shards = sorted(name for name in files if "-of-" in name)
        yield server
        server.shutdown()


def fetch(hub, cache, offline="0"):
    env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(cache / "home"),
        "HF_HUB_OFFLINE": offline,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_ETAG_TIMEOUT": "10",
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", FETCH, cache], env=os.environ | env, **pipes)


def test_ranks_on_one_node_download_the_indexed_shards_once(hub, tmp_path):
    assert len(hub.shards) > 1
    expected = [COMMIT, "None", *hub.shards]
    for rank in [fetch(hub, tmp_path) for _ in range(3)]:
        out, err = rank.communicate()
        assert out.split() == expected, err
    assert sorted(n for method, n in hub.calls if method == "GET" and n.endswith("safetensors")) == hub.shards

    hub.calls.clear()
    assert fetch(hub, tmp_path, offline="1").communicate()[0].split() == expected
    assert hub.calls == []


def test_offline_with_an_empty_cache_says_so_and_asks_nobody(hub, tmp_path):
    assert "HF_HUB_OFFLINE is set" in fetch(hub, tmp_path, offline="1").communicate()[1]
    assert hub.calls == []


def test_a_file_that_came_through_xet_is_known_by_its_links_name_and_read_once(tmp_path, monkeypatch):
    monkeypatch.setenv("SERIATIM_CACHE_DIR", str(tmp_path / "cache"))
    for folder in ("blobs", "snapshot", "xet"):
        (tmp_path / folder).mkdir()
    stored = tmp_path / "xet" / ("f" * 64)
    stored.write_bytes(content := safetensors.numpy.save({"w": np.arange(7, dtype=np.uint8)}))
    sha256 = hashlib.sha256(content).hexdigest()
    (tmp_path / "blobs" / sha256).symlink_to("../xet/" + "f" * 64)
    (link := tmp_path / "snapshot" / "model.safetensors").symlink_to(f"../blobs/{sha256}")
    expected = {"w": hashlib.sha256(bytes(range(7))).hexdigest()}
    assert tensor_digests(link) == expected
    stored.write_bytes(b"it would not even parse")
    assert tensor_digests(link) == expected
