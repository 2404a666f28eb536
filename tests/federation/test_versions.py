"""A peer of release 0.1.0 speaks `fedmix.v1`."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from fedmix_client.plan import WorkerPlan
from fedmix_client.worker import work
from fedmix_common.errors import InputError
from fedmix_common.wire.invite import Invite
from support.federation import small
from support.puppet import channel_to


def test_an_older_worker_is_turned_away_and_the_coordinator_says_why(lab, caplog):
    invite = lab.serve(small()).invite
    with channel_to(invite) as channel, pytest.raises(grpc.RpcError) as raised:
        call = channel.stream_stream("/fedmix.v1.Coordinator/Work")
        next(call(iter([b""]), metadata=invite.metadata, timeout=60))
    assert raised.value.code() == grpc.StatusCode.UNIMPLEMENTED  # which it puts into words
    assert "another version of fedmix" in caplog.text


def test_a_worker_says_at_once_that_the_coordinator_is_of_another_version(lab):
    echo = {"Work": grpc.stream_stream_rpc_method_handler(lambda requests, context: requests)}
    service = grpc.method_handlers_generic_handler("fedmix.v1.Coordinator", echo)
    server = grpc.server(ThreadPoolExecutor(1), [service])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    Invite(address=address, tls=False, ca="", token="t").write(lab.root / "invite.json")
    with pytest.raises(InputError, match=r"this version of fedmix\. Install the same"):
        lab.start(work(WorkerPlan(lab.root / "invite.json"))).result()
    server.stop(None).wait()
