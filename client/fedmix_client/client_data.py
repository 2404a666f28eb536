"""The records that a worker trains on: shares of a benchmark, or one site's own."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from fedmix_client.engines.trainer import Trainer
from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.data.records import Means, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.experiment import Experiment
from fedmix_common.tensors.flat import MalformedError
from fedmix_common.wire import fedmix_pb2 as pb

if TYPE_CHECKING:
    from fedmix_client.site.site import Site


class ClientData(Protocol):
    schema: DataSchema
    everyone: Mapping[str, Subset] | None  # other clients' records, for Global Mixup
    ready: pb.Ready

    def share(self, client: str) -> Subset: ...

    def means(self, trainer: Trainer, client: str, round_number: int) -> Means: ...

    def held_out(self) -> Subset: ...


class BenchmarkData:
    def __init__(self, experiment: Experiment, path: Path | None) -> None:
        self._benchmark = load_benchmark(experiment, path)
        self._is_hidden = experiment.method.layer is not None
        self.schema = self._benchmark.schema
        self.everyone: Mapping[str, Subset] | None = self._benchmark.clients
        self.ready = pb.Ready(fingerprint=self._benchmark.fingerprint)

    def share(self, client: str) -> Subset:
        return self._benchmark.clients[client]

    def means(self, trainer: Trainer, client: str, round_number: int) -> Means:
        # Input means are the same whichever round first asks for them, as after a resume.
        return trainer.means(client, round_number if self._is_hidden else 0, self.share(client))

    def held_out(self) -> Subset:
        raise MalformedError("only sites are asked to evaluate")


class SiteData:
    def __init__(self, experiment: Experiment, site: "Site", schema: DataSchema) -> None:
        site.prepare(schema)
        self._site = site
        self._is_hidden = experiment.method.layer is not None
        self.schema = schema
        self.everyone: Mapping[str, Subset] | None = None
        self.ready = pb.Ready(records=len(site.train))

    def share(self, client: str) -> Subset:
        return self._site.train

    def means(self, trainer: Trainer, client: str, round_number: int) -> Means:
        if self._is_hidden:
            return trainer.means(client, round_number, self._site.train, self._site.hidden_groups())
        return self._site.release_means()

    def held_out(self) -> Subset:
        return self._site.test
