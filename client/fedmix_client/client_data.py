"""What a worker knows of its clients: parts of a benchmark, or one site's own records."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from fedmix_client.budget.shares import benchmark_noise
from fedmix_client.means.averaging import Encode
from fedmix_client.means.sharing import class_sums, release_means
from fedmix_client.site.state_store import StateStore
from fedmix_common.data.backbone import Backbone
from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.data.records import Means, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.experiment import Experiment
from fedmix_common.methods.context import Tensors
from fedmix_common.pretrained.features import Hardware
from fedmix_common.tensors.flat import MalformedError
from fedmix_common.wire import fedmix_pb2 as pb

if TYPE_CHECKING:
    from fedmix_client.budget.site import BudgetSite
    from fedmix_client.site.site import Site


class ClientData(ABC):
    schema: DataSchema
    ready: pb.Ready
    others: dict[str, Subset]  # the records that Global Mixup may read

    @abstractmethod
    def subset(self, client: str) -> Subset: ...

    @abstractmethod
    def held_out(self, client: str) -> Subset: ...

    @abstractmethod
    def means(self, client: str, round_number: int, encode: Encode | None) -> Means:
        """Of the inputs, or of what `encode` makes of them."""

    def records(self, client: str) -> int:
        """The count that is told, and by which its update is weighted."""
        return len(self.subset(client))

    def pay_for_round(self, experiment: Experiment, client: str, number: int) -> float | None:
        """Under a budget, returns the noise to train with."""
        return benchmark_noise(experiment, self.records(client)) if experiment.has_budget else None

    def class_sums(self, clients: Sequence[str]) -> dict[str, Tensor]:
        raise MalformedError("a site adds its class centres under masks only")

    def validation(self, client: str) -> Subset:
        raise MalformedError("a benchmark's validation records are the coordinator's")

    def seed(self) -> int | None:
        """For one task's draws, if they are not to follow the experiment's seed."""
        return None

    def load_state(self, task: pb.Task, sent: Tensors) -> Tensors:
        """What a client kept. In a benchmark it follows the client, through the coordinator."""
        return sent

    def keep_state(self, task: pb.Task, state: Tensors) -> Tensors:
        """Returns what the coordinator is to keep."""
        return state


class BenchmarkData(ClientData):
    def __init__(
        self,
        experiment: Experiment,
        path: Path | None,
        backbone: Backbone | None,
        hardware: Hardware,
    ) -> None:
        self._experiment = experiment
        self._benchmark = load_benchmark(experiment, path, lambda takes: backbone, hardware)
        self.schema, self.others = self._benchmark.schema, self._benchmark.clients
        self.ready = pb.Ready(fingerprint=self._benchmark.fingerprint)

    def subset(self, client: str) -> Subset:
        return self._benchmark.clients[client]

    def held_out(self, client: str) -> Subset:
        if client not in self._benchmark.held_out:
            raise MalformedError("this benchmark's clients hold out no records")
        return self._benchmark.held_out[client]

    def means(self, client: str, round_number: int, encode: Encode | None) -> Means:
        subset = self.subset(client)
        return release_means(self._experiment, self.schema, client, round_number, subset, encode)

    def class_sums(self, clients: Sequence[str]) -> dict[str, Tensor]:
        subsets = {client: self.subset(client) for client in clients}
        records = sum(map(len, self._benchmark.clients.values()))
        return class_sums(self._experiment, self.schema, subsets, records)


class SiteData(ClientData):
    def __init__(self, site: "Site | BudgetSite", schema: DataSchema, hardware: Hardware) -> None:
        site.prepare(schema, hardware)
        self._train, self._test = site.train, site.test
        self.schema, self.others = schema, {}
        self.ready = pb.Ready(records=self.records(""))

    def subset(self, client: str) -> Subset:
        return self._train

    def held_out(self, client: str) -> Subset:
        return self._test

    def seed(self) -> int | None:
        """Secret and fresh, or a round that is trained again could be subtracted exactly."""
        return secrets.randbits(128)

    def load_state(self, task: pb.Task, sent: Tensors) -> Tensors:
        is_repeatable = task.kind == pb.Task.TRAIN  # its own round's state may be there already
        return StateStore(task.id.run, task.clients[0]).load(task.id.round - is_repeatable)

    def keep_state(self, task: pb.Task, state: Tensors) -> Tensors:
        StateStore(task.id.run, task.clients[0]).save(task.id.round, state)
        return {}


class PlainSiteData(SiteData):
    def __init__(
        self, experiment: Experiment, site: "Site", schema: DataSchema, hardware: Hardware
    ) -> None:
        self._experiment, self._site = experiment, site
        super().__init__(site, schema, hardware)

    def validation(self, client: str) -> Subset:
        return self._site.validation

    def means(self, client: str, round_number: int, encode: Encode | None) -> Means:
        if encode is None:
            return self._site.release_means()
        subset, groups = self._site.grouped, self._site.hidden_groups()
        return release_means(self._experiment, self.schema, client, 0, subset, encode, groups)


class BudgetSiteData(SiteData):
    def __init__(self, site: "BudgetSite", schema: DataSchema, hardware: Hardware) -> None:
        self.site = site
        super().__init__(site, schema, hardware)

    def records(self, client: str) -> int:
        return self.site.records

    def pay_for_round(self, experiment: Experiment, client: str, number: int) -> float:
        return self.site.charge_round(experiment, number)

    def means(self, client: str, round_number: int, encode: Encode | None) -> Means:
        raise MalformedError("under a budget, a site has no means of groups")
