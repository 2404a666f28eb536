"""Collects the means of the clients' groups (MAFL), and keeps the pool that is sent out."""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np

from fedmix_common import limits
from fedmix_common.data.records import Means
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.tasks import task_of
from fedmix_common.tensors.codec import pack
from fedmix_common.tensors.flat import FlatTensors, size_of
from fedmix_common.updates.rules import most_weight
from fedmix_server.means.centres import MOST_DEVIATIONS
from fedmix_server.means.pooling import label_prior, make_pool, overall_mean
from fedmix_server.population.base import Population
from fedmix_server.rounds.collectors import MeansCollector, means_layout
from fedmix_server.storage.details import Details
from fedmix_server.workers.payloads import Payload

log = logging.getLogger("fedmix")

_LEAST_GROUP_SHOWN = 10


class MeansPool:
    def __init__(
        self, population: Population, shape: tuple[int, ...], schema: DataSchema, details: Details
    ) -> None:
        self._population = population
        self._experiment = population.experiment
        self._shape = shape
        self._classes = task_of(schema).outputs
        self._are_images = schema.kind == "image" and not self._experiment.method.layer
        self._details = details
        self._parts: dict[str, Means] = {}
        self._records: dict[str, int] = {}  # kept, since a site may leave
        self._flat: FlatTensors | None = None
        self._payloads: list[Payload] = []
        self._has_warned = False

    async def payloads_for(
        self, round_number: int, cohort: Sequence[str], model: list[Payload]
    ) -> list[Payload]:
        """What the round's workers need besides the model: the pool, if the method has one."""
        if not self._experiment.shares_means:
            return []
        if self._experiment.method.layer:  # hidden states change with the weights
            self._parts = {}
            await self._collect(round_number, cohort, model)
        elif (due := self._population.means_due()) or self._of_revoked_sites():
            await self._collect(round_number, due, [])
        return self._payloads

    async def _collect(
        self, round_number: int, clients: Sequence[str], payloads: list[Payload]
    ) -> None:
        experiment, dispatcher = self._experiment, self._population.dispatcher
        most_bytes = limits.POOL_BYTES
        if experiment.is_sites_run:
            most_bytes //= max(experiment.partition.clients, len(self._parts) + len(clients))
        else:
            self._check_size(clients)
        collector = MeansCollector(self._shape, self._classes, most_bytes)
        phase = self._population.phase("means", round_number, clients)
        await dispatcher.gather(phase, collector, payloads)
        self._population.on_means(phase.done)
        self._parts |= collector.parts
        self._records |= phase.records
        if experiment.is_sites_run and experiment.means.rehearse:
            self._warn_of_large_groups(collector.parts)
        for site in self._of_revoked_sites():
            del self._parts[site]
        if not self._parts and not self._has_warned:
            log.warning(
                "No client has shared a mean, so training is plain FedAvg. Each has fewer records "
                "than means.cutoff or than its own floor, or its means were rejected."
            )
            self._has_warned = True
        await dispatcher.compute(self._rebuild)
        if not experiment.is_sites_run:
            self._parts, self._flat = {}, None  # no client comes late, so free the copies

    def _warn_of_large_groups(self, parts: Mapping[str, Means]) -> None:
        size = int(self._experiment.means.group_size)
        for site, means in parts.items():
            if self._records[site] >= 2 * size * len(means):
                log.warning(
                    "%s sent %d means of its %d records, so rehearsal gains little from it. Its "
                    "floor is above means.group_size, or it keeps to an earlier release.",
                    *(site, len(means), self._records[site]),
                )

    def _of_revoked_sites(self) -> set[str]:
        return self._population.dispatcher.revoked & self._parts.keys()

    def _rebuild(self) -> None:
        flat, pool = FlatTensors.empty(()), None
        if self._parts:
            experiment, fold = self._experiment, self._experiment.means.fold
            by_records = self._parts, self._records, most_weight(experiment, self._records)
            if fold == "all":
                pool = overall_mean(*by_records)
            else:
                pool = make_pool(list(self._parts.values()), experiment.seed, fold)
            if experiment.is_sites_run and not experiment.method.layer:
                reach = MOST_DEVIATIONS + 6 * experiment.means.noise
                pool.x.clamp_(-reach, reach)
            prior = label_prior(*by_records)
            flat = pack({"x": pool.x, "y": pool.y, "prior": prior})
        if not (self._flat and np.array_equal(self._flat.buffer, flat.buffer)):
            self._flat, self._payloads = flat, [Payload("pool", flat)]
            if self._are_images and self._hides_records():
                self._details.save_means(pool)

    def _hides_records(self) -> bool:
        """People share run folders, and no site's floor guards a benchmark on their own files."""
        if self._experiment.data.source != "files":
            return True
        rules, smallest = self._experiment.means, min(self._population.roster().values())
        if rules.group_size != "all":
            smallest = min(smallest, rules.group_size)
        return rules.grouping == "random" and smallest >= _LEAST_GROUP_SHOWN

    def _check_size(self, clients: Sequence[str]) -> None:
        size, roster = self._experiment.means.group_size, self._population.roster()
        count = sum(1 if size == "all" else math.ceil(roster[c] / size) for c in clients)
        needed = size_of(means_layout(count, self._shape, self._classes))
        if needed > limits.POOL_BYTES:
            raise InputError(
                f"{count:,} means would take {needed:,} bytes, past the pool's limit of "
                f"{limits.POOL_BYTES:,}. Raise means.group_size."
            )
