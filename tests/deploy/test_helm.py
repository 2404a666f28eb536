import base64
import json
import os
import re
import sys
from pathlib import Path

import pytest

from support.deployment import METHOD, ROOT, read_metrics, started, wait_until
from support.kubernetes import HOST, PORT, api_server

pytestmark = pytest.mark.cluster

CHART = ROOT / "deploy/helm/fedmix"
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster("kubectl", "label", "ns/default", "pod-security.kubernetes.io/warn=restricted")
        yield cluster


def install(cluster, release, *options, check=True):
    words = ["helm", "upgrade", "--install", release, CHART, "--set=image=fedmix:cuda", *options]
    return cluster(*words, check=check)


def pod_of(cluster, job):
    return cluster.get("job", job)["spec"]["template"]["spec"]


def jobs_of(cluster, release):
    jobs = cluster.get("jobs", f"--selector=app.kubernetes.io/instance={release}")["items"]
    return {job["metadata"]["name"]: job["spec"] for job in jobs}


def test_the_chart_installs_upgrades_and_keeps_its_volume(cluster):
    cluster("helm", "lint", "--strict", CHART, "--set=image=fedmix:cuda")
    installed = install(cluster, "life", "--set=workers.count=4", "--set=dataClaim=images")

    assert "PodSecurity" not in installed.stderr
    assert jobs_of(cluster, "life")["life-1-workers"]["parallelism"] == 4
    worker = pod_of(cluster, "life-1-workers")
    assert worker["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    assert worker["automountServiceAccountToken"] is False
    claims = [each["persistentVolumeClaim"] for each in worker["volumes"] if each["name"] == "data"]
    assert claims == [{"claimName": "images", "readOnly": True}]
    assert "life-storage" not in json.dumps(worker)

    install(cluster, "life", "--set=workers.count=0", "--set=coordinator.serviceType=LoadBalancer")
    assert list(jobs_of(cluster, "life")) == ["life-2-coordinator"]

    cluster("helm", "uninstall", "life")
    assert jobs_of(cluster, "life") == {}
    assert "deletionTimestamp" not in cluster.get("pvc", "life-storage")["metadata"]


def test_variables_reach_both_kinds_of_pod(cluster):
    env = [
        {"name": "HF_ENDPOINT", "value": "https://mirror.example.com"},
        {"name": "HTTPS_PROXY", "valueFrom": {"secretKeyRef": {"name": "proxy", "key": "url"}}},
    ]
    install(cluster, "vars", f"--set-json=env={json.dumps(env)}")

    for job in ("vars-1-coordinator", "vars-1-workers"):
        assert pod_of(cluster, job)["containers"][0]["env"] == env


def test_the_coordinator_may_touch_only_its_invite(cluster):
    install(cluster, "rights")

    def may(verb, resource):
        account = "--as=system:serviceaccount:default:rights-coordinator"
        return cluster("kubectl", "auth", "can-i", verb, resource, account, check=False).stdout

    assert may("patch", "secret/rights-1-invite") == "yes\n"
    assert may("patch", "secret/another") == may("list", "secrets") == "no\n"


@pytest.mark.parametrize(
    ("option", "message"), [("--set=workers.cont=3", "cont"), ("--set=image=", "Set image")]
)
def test_bad_values_are_refused(cluster, option, message):
    refused = install(cluster, "bad", option, check=False)

    assert refused.returncode != 0
    assert message in refused.stderr


def command_in(root, cluster, job):
    """Plays the kubelet's part: fills a pod's ConfigMap volumes under `root`, and points there."""
    pod = pod_of(cluster, job)
    (container,) = pod["containers"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        folder = Path(f"{root}{mount['mountPath']}")
        folder.mkdir(parents=True, exist_ok=True)
        if source := volumes[mount["name"]].get("configMap"):
            for name, text in cluster.get("configmap", source["name"]).get("data", {}).items():
                (folder / name).write_text(text)
    words = [re.sub(r"(^|=)/", rf"\1{root}/", w) for w in container["command"] + container["args"]]
    return [*cluster.inside, *words], f"{root}{container['workingDir']}"


def test_the_pods_commands_pass_the_invite_and_finish_a_run(cluster, tmp_path):
    (tmp_path / "short.toml").write_text('rounds = 9\nmethod.name = "mine.py:Mine"')
    (tmp_path / "mine.py").write_text(METHOD)
    install(
        *(cluster, "real", "--set=workers.gpu=false", "--set=experiment=short.toml"),
        *(f"--set-file=files.short\\.toml={tmp_path}/short.toml", "--set=settings={rounds=3}"),
        f"--set-file=files.mine\\.py={tmp_path}/mine.py",
        "--set=workers.args={--server=127.0.0.1,--method=mine.py:Mine}",  # there is no cluster DNS
    )
    account = Path(f"{tmp_path}/coordinator{ACCOUNT}")
    account.mkdir(parents=True)
    (account / "namespace").write_text("default")
    (account / "ca.crt").write_text(cluster.ca.read_text())
    token = cluster("kubectl", "create", "token", "real-coordinator").stdout.strip()
    (account / "token").write_text(token)
    variables = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "KUBERNETES_SERVICE_HOST": HOST,
        "KUBERNETES_SERVICE_PORT": str(PORT),
    }

    def shared():
        data = cluster.get("secret", "real-1-invite").get("data", {})
        return {name: base64.b64decode(value) for name, value in data.items()}

    command, folder = command_in(tmp_path / "coordinator", cluster, "real-1-coordinator")
    with started(*command, cwd=folder, env=variables) as coordinator:
        invite = wait_until(shared, "the invite")["invite.json"]
        command, folder = command_in(tmp_path / "worker", cluster, "real-1-workers")
        (tmp_path / "worker/secrets/invite.json").write_bytes(invite)
        with started(*command, cwd=folder, env=variables) as worker:
            assert (worker.wait(300), coordinator.wait(60)) == (0, 0)

    metrics = read_metrics(tmp_path / "coordinator/work/runs/run")
    assert [line["loss"] for line in metrics] == pytest.approx([0.5] * 3)
    assert shared() == {"invite.json": invite, "finished": b""}
    assert json.loads(invite)["address"] == "real-coordinator:8470"
    assert b"PRIVATE KEY" not in invite
