"""Adds up the clients' class centres once, and keeps the pool that comes of them."""

import logging
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedmix_common import limits
from fedmix_common.data.class_sums import SumsFormat
from fedmix_common.data.records import Means
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.learning import TABLE_MODELS
from fedmix_common.tensors.codec import pack
from fedmix_server.means.centres import pool_of
from fedmix_server.population.base import Population
from fedmix_server.rounds.collectors import SumCollector
from fedmix_server.storage.run_folder import RunFolder
from fedmix_server.workers.payloads import Payload

log = logging.getLogger("fedmix")

_LACKING = 0.3  # of all records, whose classes the average client does not have
_RECORDS_TO_SIGN = 20


class CentresPool:
    def __init__(self, population: Population, schema: DataSchema, folder: RunFolder) -> None:
        self._population, self._schema, self._folder = population, schema, folder
        self._experiment = population.experiment
        self._payloads: list[Payload] | None = None
        needed = 4 * len(schema.classes) * (math.prod(schema.input_shape) + len(schema.classes))
        if needed > limits.POOL_BYTES:
            raise InputError(
                f"The classes' centres would take {needed:,} bytes, past the pool's limit of "
                f"{limits.POOL_BYTES:,}. Lower data.image_size, or set method.name=fedavg."
            )

    async def payloads_for(
        self, round_number: int, cohort: Sequence[str], model: list[Payload]
    ) -> list[Payload]:
        if self._payloads is None:
            compute = self._population.dispatcher.compute
            # Sites add their centres with the same others only, and by now some may be gone.
            if (pool := await compute(self._folder.pool)) is None:
                total, clients = await self._add_up(round_number)
                pool = await compute(self._make_pool, total, clients)
            self._payloads = [Payload("pool", await compute(pack, pool))] if pool else []
        return self._payloads

    async def _add_up(self, round_number: int) -> tuple[Mapping[str, Tensor], int]:
        """The sum, and how many clients are in it."""
        population, roster = self._population, self._population.roster()
        records = sum(roster.values())
        form = SumsFormat.of(self._experiment, self._schema, records)
        if self._experiment.is_sites_run:
            phase = population.phase("mean sums", round_number, list(roster))
            total = await population.sums.add_up(
                phase, form.layout, str(records), same_members=True
            )
            return total.tensors, len(total.records)
        collector = SumCollector(form.layout)
        phase = population.phase("means", round_number, list(roster))
        await population.dispatcher.gather(phase, collector, [])
        return collector.total, len(roster)

    def _make_pool(self, total: Mapping[str, Tensor], clients: int) -> dict[str, Tensor]:
        experiment, schema = self._experiment, self._schema
        if not (pool := pool_of(total, schema) if total else None):
            log.warning(
                "Too few clients have added class centres, so training is plain FedAvg. A client "
                "adds none if it has fewer records than means.cutoff, too few of a class for its "
                "floor, or an earlier release of other means."
            )
            return {}
        tensors = {name: own for name, own in vars(pool).items() if own is not None}
        if experiment.is_sites_run:
            self._folder.save_pool(tensors)
        # People share run folders, and no site's floor guards a benchmark on their own files.
        is_exact = experiment.data.source == "files" and experiment.means.rehearse
        if schema.kind == "image" and not is_exact:
            self._folder.details.save_means(Means(pool.x, pool.y))
        if advice := rehearsal_advice(experiment, schema, total, clients):
            log.info(advice)
        return tensors


def rehearsal_advice(
    experiment: Experiment, schema: DataSchema, total: Mapping[str, Tensor], clients: int
) -> str | None:
    """Table models and heads take so few steps in a round that they forget no class."""
    means, counts, holders = experiment.means, total["counts"], total["holders"].clamp_min(1)
    if (
        means.rehearse
        or not means.can_rehearse_centres(experiment)
        or means.epsilon
        or experiment.model.name in TABLE_MODELS
        or schema.backbone
        or schema.kind == "text"
    ):
        return None
    signable = torch.where(counts >= _RECORDS_TO_SIGN * holders, counts, 0)
    lacking = float((signable * (1 - holders / clients)).sum() / counts.sum())
    if lacking < _LACKING:
        return None
    advice = (
        f"The average client lacks classes that hold {lacking:.0%} of the records. A new run with "
        "--set means.rehearse=0.1 may be some points more accurate."
    )
    if experiment.is_sites_run:
        advice += " It can show who took part, so each site must pass --allow-rehearsal."
    return advice
