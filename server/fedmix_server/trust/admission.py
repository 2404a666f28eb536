"""Who may join, and under which name."""

from collections.abc import Collection

from fedmix_common import limits
from fedmix_common.errors import InputError, RefusedError
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.trust.secrets import Grant, Secrets, check_name

_LONGEST_KEY = 128


class Admission:
    def __init__(self, secrets: Secrets, sites_run: bool) -> None:
        self._secrets = secrets
        self._sites_run = sites_run
        self._numbers: dict[str, int] = {}  # by instance, so a worker keeps its name on return

    def name_for(self, hello: pb.Hello, grant: Grant, present: Collection[str]) -> str:
        """The name that this worker may use. Raises if it may not join."""
        if not grant.may_work:
            raise RefusedError("This token is for health checks only.")
        if max(len(hello.instance), len(hello.host), len(hello.site_key)) > _LONGEST_KEY:
            raise RefusedError("The greeting is malformed.")
        if hello.site_key and not self._sites_run:
            raise InputError("This is a benchmark run, but the worker was started with --data.")
        if self._sites_run and not hello.site_key:
            raise InputError("This is a sites run, so each worker needs --data with its own files.")
        name = grant.name or hello.name or "worker"
        check_name(name)
        if not self._sites_run:
            name = f"{name}-{self._numbers.setdefault(hello.instance, len(self._numbers) + 1)}"
        if len(present) >= limits.WORKERS and name not in present:
            raise RefusedError(f"The coordinator is full: it takes {limits.WORKERS} workers.")
        if self._sites_run and not grant.name:
            self._secrets.bind_name(name, hello.site_key)
        return name
