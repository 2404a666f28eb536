"""Downloads from a stand-in for the hub, on loopback."""

import hashlib
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from fedmix_common.errors import InputError, UnreachableError
from support.public_sets import contents, expected, images, load, prose, write_parquet

MNIST = "/datasets/ylecun/mnist/resolve/77f3279092a1c1579b2250db8eafed0ad422088c/mnist"
TRAIN, TEST = images(20, (1, 28, 28)), images(10, (1, 28, 28), seed=1)


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if statuses := self.server.statuses[self.command]:
            return self.send_error(statuses.pop(0))
        content = self.server.files.get(self.path)
        if content is None:
            return self.send_error(404)
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        self.send_response(206 if start else 200)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", f'"{self.server.checksum(content)}"')
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        return content[start:]

    def do_GET(self):
        if body := self.do_HEAD():
            self.server.downloads.append(self.path)
            self.server.tokens.append(self.headers.get("Authorization"))
            self.wfile.write(self.server.faults.pop(0)(body) if self.server.faults else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.downloads, server.faults, server.tokens = {}, [], [], []
    server.statuses = {"HEAD": [], "GET": []}
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between attempts
    server.checksum = lambda content: hashlib.sha256(content).hexdigest()
    for split, records in {"train": TRAIN, "test": TEST}.items():
        write_parquet(tmp_path / split, *records, ("image", "label"))
        server.files[f"{MNIST}/{split}-00000-of-00001.parquet"] = (tmp_path / split).read_bytes()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def corrupt(body):
    return body[:500] + bytes([body[500] ^ 1]) + body[501:]


def assert_loads():
    benchmark = load("mnist", None)
    assert contents(*benchmark.clients.values()) == expected(*TRAIN)
    assert contents(benchmark.test) == expected(*TEST)


def test_a_set_is_downloaded_without_the_users_token_and_then_works_offline(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert_loads()
    assert hub.tokens == [None, None]
    stop(hub)
    assert_loads()


@pytest.mark.parametrize("fault", [corrupt, lambda body: body[:500]], ids=["corrupt", "cut"])
def test_one_bad_transfer_is_repeated(hub, fault):
    hub.faults = [fault]
    assert_loads()
    assert len(hub.downloads) == 3


def test_a_cut_transfer_continues_where_it_stopped(hub, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 100)
    rests = []
    hub.faults = [lambda body: body[:500], lambda body: rests.append(body) or body]
    assert_loads()
    assert rests == [hub.files[hub.downloads[0]][500:]]


def test_a_file_that_stays_corrupt_is_refused_and_not_kept(hub, tmp_path):
    hub.faults = [corrupt, corrupt]
    with pytest.raises(InputError, match="does not match the published checksum"):
        load("mnist", None)
    assert not list((tmp_path / "cache").rglob("*.parquet"))
    assert_loads()


def test_a_small_file_is_checked_by_its_git_id(hub):
    text = prose(2000, 0).replace('"', "'")
    content = f'character_id,text\nLEAR,"{text}"\n'.encode()
    hub.files = {"/datasets/flwrlabs/shakespeare/resolve/2cfe3a5/shakespeare.csv": content}
    hub.checksum = lambda body: hashlib.sha1(b"blob %d\0%b" % (len(body), body)).hexdigest()
    hub.faults = [corrupt]
    assert list(load("shakespeare", None, kind="natural", clients=1).clients) == ["LEAR"]
    assert len(hub.downloads) == 2


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_busy_hub_is_asked_again(hub, method, status):
    hub.statuses[method] = [status] * 2
    assert_loads()
    assert hub.statuses[method] == []


@pytest.mark.parametrize(
    ("fail", "kind"),
    [
        (stop, UnreachableError),
        (lambda hub: hub.statuses.update(HEAD=[429] * 99), UnreachableError),
        (lambda hub: hub.statuses.update(GET=[503] * 99), UnreachableError),
        (lambda hub: hub.statuses.update(HEAD=[403] * 99), InputError),
        (lambda hub: hub.files.clear(), InputError),
    ],
    ids=["down", "limited", "busy", "forbidden", "missing"],
)
def test_without_the_hub_only_a_lasting_failure_is_bad_input(hub, fail, kind):
    fail(hub)
    with pytest.raises(kind, match=r"Cannot download .*ylecun/mnist.*data\.path"):
        load("mnist", None)


# Forking after the imports, and before any thread, spares 20 imports of torch.
CROWD = """
import multiprocessing, os
import huggingface_hub.hf_api, pyarrow.compute, pyarrow.parquet
from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.experiment import Experiment

def work():
    start.wait()
    benchmark = load_benchmark(Experiment(data={"source": "mnist"}, partition={"clients": 5}), None)
    os.write(1, f"{benchmark.fingerprint}\\n".encode())

processes = multiprocessing.get_context("fork")
start = processes.Barrier(20)
for _ in range(20):
    processes.Process(target=work).start()
"""


def test_twenty_processes_that_share_an_empty_cache_download_once(hub):
    crowd = subprocess.run([sys.executable, "-c", CROWD], capture_output=True, text=True)
    fingerprint = load("mnist", None, kind="classes", clients=5).fingerprint
    assert crowd.stdout.split() == [fingerprint] * 20, crowd.stderr
    assert sorted(hub.downloads) == sorted(hub.files)
