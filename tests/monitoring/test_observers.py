"""The live page, Prometheus, TensorBoard and the per-round callback."""

import asyncio
import base64
import json
import socket
import ssl
import sys
import threading
from contextlib import closing
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fedmix
from fedmix.monitoring.prometheus import exposition
from fedmix_common.errors import ConflictError, InputError
from fedmix_common.wire.invite import CERTIFICATE_NAME
from fedmix_server.progress.status import RunStatus, WorkerStatus
from fedmix_server.progress.status_file import read_status
from support.federation import linear, small
from support.pages import monitored, text_of


def get(port, path, tls=None, **headers):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        if tls:
            connection.connect()
            connection.sock = tls.wrap_socket(connection.sock, server_hostname=CERTIFICATE_NAME)
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def samples(text):
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


def test_the_monitor_serves_the_page_the_status_and_metrics(lab, caplog):
    with monitored(lab, caplog, small()) as (server, port):
        assert f"http://127.0.0.1:{port}/" in caplog.text
        server.worker()
        last = list(server.finished().metrics)[-1]
        values = {sample.name: sample.value for sample in samples(get(port, "/metrics")[1])}
        assert (values["fedmix_round"], values["fedmix_accuracy_ratio"]) == (2, last.accuracy)
        assert json.loads(get(port, "/status.json")[1])["loss"] == last.loss
        assert "worker-1 cpu idle" in text_of(get(port, "/")[1])
        assert get(port, "/model.safetensors")[0] == 404
        assert get(port, "/", Host="elsewhere.invalid")[0] == 403


def test_beyond_loopback_the_monitor_needs_tls_and_its_token(lab, caplog):
    with monitored(lab, caplog, small(), "0.0.0.0:0") as (server, port):
        kept_in = server.secrets.private / "monitor"
        token, tls = (kept_in / "token").read_text(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.load_verify_locations(kept_in / "ca.pem")
        password = base64.b64encode(f"anyone:{token}".encode()).decode()
        answers = {f"Bearer {token}": 200, f"Basic {password}": 200, "Bearer no": 401, "": 401}
        for header, code in answers.items():
            assert get(port, "/metrics", tls, Authorization=header)[0] == code
        with pytest.raises(OSError):
            get(port, "/metrics", Authorization=f"Bearer {token}")
        assert token not in caplog.text and (kept_in / "token").stat().st_mode & 0o077 == 0


def test_a_taken_or_missing_port_stops_the_run_before_it_starts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ConflictError):
        fedmix.run(small(), out=tmp_path, monitor=taken.getsockname()[1])
    with pytest.raises(InputError, match="PORT or HOST:PORT"):
        fedmix.run(small(), out=tmp_path, monitor="yes")
    assert not list(tmp_path.iterdir())


def test_a_workers_words_stay_inside_their_label():
    device = 'a"} 1\nfedmix_round 9\\'
    worker = WorkerStatus(name="north", device=device, activity="idle", clients=0)
    found = samples(exposition(RunStatus(rounds=1, workers=[worker])).decode())
    assert found[-1].labels == {"worker": "north", "device": device}


def test_tensorboard_and_a_callback_get_every_round_inside_a_running_loop(tmp_path):
    calls = []

    def on_round(metrics):
        calls.append((metrics.round, threading.current_thread()))

    async def cell():
        return fedmix.run(small(), out=tmp_path, model=linear, on_round=on_round, tensorboard=True)

    result = asyncio.run(cell())
    assert calls == [(1, threading.current_thread()), (2, threading.current_thread())]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("accuracy")
    assert [e.value for e in events] == pytest.approx([m.accuracy for m in result.metrics])


def test_without_tensorboard_the_advice_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(InputError, match=r"pip install -e '\.\[tensorboard\]'"):
        fedmix.run(small(), out=tmp_path, tensorboard=True)


@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_in_the_callback_stops_the_run_and_reaches_the_caller(tmp_path, kind):
    def fail(metrics):
        raise kind

    with pytest.raises(kind):
        fedmix.run(small({"rounds": 10**6}), out=tmp_path, model=linear, on_round=fail)
    assert read_status(tmp_path).state == "stopped"
