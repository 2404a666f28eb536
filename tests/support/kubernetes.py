"""A real Kubernetes API server in a network namespace. It has no nodes, so no pod ever runs."""

import json
import os
import secrets
from contextlib import ExitStack, contextmanager

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from support.deployment import inside, need_programs, network_namespace, run, started, wait_until

HOST, PORT = "127.0.0.1", 6443


class Cluster:
    def __init__(self, namespace, folder):
        self.inside = inside(namespace)
        self.ca = folder / "certificates/apiserver.crt"
        own = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        self.environment = own | {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}

    def __call__(self, *words, **options):
        return run(*self.inside, *words, env=self.environment, **options)

    def get(self, *words):
        return json.loads(self("kubectl", "get", *words, "--output=json").stdout)


@contextmanager
def api_server(folder):
    need_programs("etcd", "kube-apiserver", "kubectl", "helm")
    token, key = secrets.token_hex(), folder / "accounts.pem"
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    key.write_bytes(
        ec.generate_private_key(ec.SECP256R1()).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    options = {
        "etcd-servers": f"http://{HOST}:2379",
        "bind-address": HOST,
        "secure-port": PORT,
        "advertise-address": "192.0.2.1",  # may not be loopback, and nothing dials it
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": "10.0.0.0/24",
        "cert-dir": folder / "certificates",
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": "https://kubernetes.default.svc",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
    }
    with ExitStack() as stack:
        cluster = Cluster(stack.enter_context(network_namespace()), folder)
        log = stack.enter_context((folder / "servers.log").open("w"))
        for command in (
            ["etcd", f"--data-dir={folder}/etcd"],
            ["kube-apiserver", *(f"--{name}={value}" for name, value in options.items())],
        ):
            stack.enter_context(started(*cluster.inside, *command, stdout=log, stderr=log))
        server = {"server": f"https://{HOST}:{PORT}", "certificate-authority": str(cluster.ca)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        (folder / "config").write_text(json.dumps(config))
        wait_until(
            lambda: cluster("kubectl", "get", "--raw=/readyz", check=False).returncode == 0,
            f"the API server; see {log.name}",
        )
        yield cluster
