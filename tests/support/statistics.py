"""The sums of a sites run's statistics, with both halves but without a wire or masks."""

import asyncio

import numpy as np

from fedmix_common.data.agreement import agree_on_layout
from fedmix_server.population.statistics import Summed, pooled_schema


def summed_schema(sites, experiment, seen=None):
    """`seen` is given each total."""

    async def add_up(request):
        addends = {name: site.statistics(request.model_dump_json()) for name, site in sites.items()}
        arrays = {
            key: np.zeros(shape, np.int64) for key, shape in request.shapes(experiment).items()
        }
        members = [name for name, addend in addends.items() if addend.records]
        for name in members:
            for key, tensor in addends[name].tensors.items():
                arrays[key] += tensor.numpy()
        if seen is not None:
            seen.update(arrays)
        return Summed(arrays, members, [])

    told = {name: site.describe().public() for name, site in sites.items()}
    return asyncio.run(pooled_schema(agree_on_layout(told, experiment), told, experiment, add_up))
