"""Many workers, many clients, many rounds, and how soon a lost task moves.

python benchmarks/scale.py [workers] [clients] [rounds] [failover]
"""

import asyncio
import resource
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fedmix import load_experiment
from fedmix.health import check_health
from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_common.wire import fedmix_pb2_grpc
from fedmix_common.wire.address import Address
from fedmix_common.wire.channel import open_channel
from fedmix_common.wire.invite import Invite
from fedmix_server.storage.run_folder import RunFolder
from measure import FEDMIX, memory_mb, set_options


@contextmanager
def started(*words):
    process = subprocess.Popen(
        [*FEDMIX, *map(str, words)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def coordinator(root, settings):
    places = ["--out", root / "run", "--secrets", root / "keys", "--listen", "127.0.0.1:0"]
    with started("server", *set_options(settings), *places) as process:
        while not (root / "keys/private/probe.json").exists():
            assert process.poll() is None
            time.sleep(0.05)
        yield process, Invite.read(root / "keys/invite.json")


async def light_worker(invite, benchmark, on_task=lambda: None):
    """Speaks the protocol on a connection of its own, and answers each task with no change."""
    async with open_channel(invite, Address.parse(invite.address)) as channel:
        call = fedmix_pb2_grpc.CoordinatorStub(channel).Work(metadata=invite.metadata)
        await call.write(pb.WorkerMessage(hello=pb.Hello(instance=secrets.token_hex())))
        await call.write(pb.WorkerMessage(ready=pb.Ready(fingerprint=benchmark.fingerprint)))
        while not (message := await call.read()).HasField("finish"):
            if message.HasField("payload"):
                specs, chunks = message.payload.tensors, [bytes(len(message.chunk))]
            elif message.chunk:
                chunks.append(bytes(len(message.chunk)))
            elif message.HasField("task"):
                on_task()
                (client,) = message.task.clients
                records = len(benchmark.clients[client])
                update = pb.Payload(name="update", tensors=specs)
                result = pb.Result(id=message.task.id, payloads=[update], records=records)
                await call.write(pb.WorkerMessage(result=result, chunk=chunks[0]))
                for chunk in chunks[1:]:
                    await call.write(pb.WorkerMessage(chunk=chunk))


def workers(root, count=1000):
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    settings = {"rounds": 10, "method.name": "fedavg", "partition.kind": "iid"}
    settings |= {"partition.clients": count, "clients_per_round": count}
    benchmark = load_benchmark(load_experiment("demo", settings), None)

    async def drive(process, invite):
        crowd = asyncio.gather(*(light_worker(invite, benchmark) for _ in range(count)))
        waits, peak = [], 0
        while RunFolder(root / "run").metrics.count() < 9 and not crowd.done():
            await asyncio.sleep(0.5)
            peak, asked = memory_mb(process.pid, "VmHWM"), time.perf_counter()
            await check_health(invite)
            waits.append(time.perf_counter() - asked)
        await crowd
        return max(waits), peak

    with coordinator(root, settings) as (process, invite):
        slowest, peak = asyncio.run(drive(process, invite))
    metrics = list(RunFolder(root / "run").metrics)
    print(
        f"{min(len(each.workers) for each in metrics)} workers in each of {len(metrics)} rounds: "
        f"{statistics.median(each.seconds for each in metrics):.2f} s a round, coordinator peak "
        f"{peak:.0f} MB, slowest health check {slowest:.2f} s"
    )


def clients(root, count=10_000):
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=125_000)
    np.savez(root / "data.npz", x=(np.eye(64)[y] * 3 + rng.normal(size=(len(y), 64))), y=y)
    settings = {"rounds": 2, "data.source": "files", "data.path": root / "data.npz"}
    settings |= {"partition.clients": count, "clients_per_round": count, "train.epochs": 1}
    began = time.perf_counter()
    with started("run", *set_options(settings), "--out", root / "run") as process:
        assert process.wait() == 0
    metrics = list(RunFolder(root / "run").metrics)
    print(
        f"{metrics[-1].clients} clients in a round, each with a mean: {metrics[-1].seconds:.1f} s "
        f"a round, {time.perf_counter() - began:.0f} s for the run of {len(metrics)}"
    )


def rounds(root, count=2000):
    folder, marks = RunFolder(root / "run"), {}
    settings = {"rounds": count + 100, "clients_per_round": 4, "recipe": "tuned"}
    with (
        coordinator(root, settings) as (server, _),
        started("client", "--invite", root / "keys/invite.json") as worker,
    ):
        for mark in (100, *range(200, count + 1, 200)):
            while folder.metrics.count() < mark:
                assert server.poll() is None
                time.sleep(0.2)
            marks[mark] = [memory_mb(process.pid, "RssAnon") for process in (server, worker)]
    for index, name in enumerate(("coordinator", "worker")):
        sizes = [both[index] for both in marks.values()]
        print(
            f"{name}'s private memory: {sizes[0]:.1f} MB at round 100, {sizes[-1]:.1f} MB at round "
            f"{count}, and at most {max(sizes) / sizes[0] - 1:+.1%} between"
        )


def failover(root):
    (root / "stuck.py").write_text(
        "import time, torch\n"
        "from fedmix_common.models.builtin import mlp\n"
        "def stall(layer, inputs):\n"
        "    if layer.training:\n"
        "        open(__file__ + '.training', 'w').close()\n"
        "        time.sleep(600)\n"
        "def make(shape, classes):\n"
        "    model = mlp(shape, classes)\n"
        "    model.register_forward_pre_hook(stall)\n"
        "    return model\n"
    )
    settings = {"rounds": 1, "method.name": "fedavg", "clients_per_round": 1}
    benchmark = load_benchmark(load_experiment("demo", settings), None)

    async def strike(invite, victim, blow):
        moved = []
        standby = asyncio.create_task(
            light_worker(invite, benchmark, lambda: moved.append(time.perf_counter()))
        )
        await asyncio.sleep(1)
        struck = time.perf_counter()
        victim.send_signal(blow)
        await standby
        return moved[0] - struck

    for name, blow in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
        own, training = root / name, root / "stuck.py.training"
        training.unlink(missing_ok=True)
        words = ["--invite", own / "keys/invite.json", "--model", f"{root}/stuck.py:make"]
        with coordinator(own, settings) as (_, invite), started("client", *words) as victim:
            while not training.exists():
                assert victim.poll() is None
                time.sleep(0.05)
            print(
                f"a {name} worker's task moved in {asyncio.run(strike(invite, victim, blow)):.2f} s"
            )


if __name__ == "__main__":
    checks = {check.__name__: check for check in (workers, clients, rounds, failover)}
    for name in sys.argv[1:] or checks:
        with tempfile.TemporaryDirectory() as root:
            checks[name](Path(root))
