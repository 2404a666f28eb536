"""The means that a client lets out under an experiment's `[means]` table, and the noise control."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedmix_client.budget.shares import release_noise
from fedmix_client.means.averaging import Encode, average_groups, draw_groups
from fedmix_client.means.noisy_centres import budgeted_centres, noisy_centres
from fedmix_client.means.privacy import private_means
from fedmix_client.means.signed_sums import signed_sums
from fedmix_common.data.class_sums import SumsFormat
from fedmix_common.data.records import Means, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.experiment import Experiment
from fedmix_common.seeds import random_for
from fedmix_common.tasks import task_of


def release_means(
    experiment: Experiment,
    schema: DataSchema,
    client: str,
    round_number: int,
    subset: Subset,
    encode: Encode | None = None,
    groups: list[Tensor] | None = None,
) -> Means:
    """A site gives its own `groups`."""
    rules = experiment.means
    if groups is None:
        # The same groups in every round: differences between groupings would expose records.
        rng = random_for(experiment.seed, "groups", 0, client)
        groups = draw_groups(subset.records.y[subset.rows], rules.group_size, rules.grouping, rng)
        # Input means are the same whichever round first asks for them, as after a resume.
        rng = random_for(experiment.seed, "noise", round_number if encode else 0, client)
    else:
        # A site's noise cannot come from the seed, or the coordinator could subtract it.
        rng = np.random.default_rng()
    if len(subset) < rules.cutoff:
        groups = []
    if rules.epsilon is not None and groups:
        means = private_means(subset, groups, schema, rules.epsilon, rules.delta, rng)
    else:
        means = average_groups(subset, groups, schema, encode)
    return with_noise(means, rules.noise, rng)


def class_sums(
    experiment: Experiment, schema: DataSchema, clients: Mapping[str, Subset], records: int
) -> dict[str, Tensor]:
    """What a benchmark's clients add, as sites would if they had no floor."""
    rules, form = experiment.means, SumsFormat.of(experiment, schema, records)
    total = form.zeros()
    for client, subset in clients.items():
        if len(subset) < rules.cutoff:
            continue
        rng = random_for(experiment.seed, "centres", 0, client)
        if rules.rehearse:
            centres = signed_sums(subset, schema, 1, rng, form.rows)
        elif epsilon := experiment.privacy.epsilon:
            noise = release_noise("class centres", epsilon, experiment.privacy.delta)
            centres = budgeted_centres(subset, schema, 1, noise, partial(_with_noise, noise, rng))
        else:
            budget = (rules.epsilon, rules.delta) if rules.epsilon else None
            centres = noisy_centres(subset, schema, 1, rng, budget)
        centres.add_to(total, form, schema, schema, rng)
    return total


def _with_noise(noise: float, rng: np.random.Generator, exact: np.ndarray) -> np.ndarray:
    return rng.normal(exact, noise)


def with_noise(means: Means, sigma: float, rng: np.random.Generator) -> Means:
    if not sigma:
        return means
    return Means(*(own + sigma * _normal(own.shape, rng) for own in (means.x, means.y)))


def noise_pool(
    experiment: Experiment, schema: DataSchema, shape: tuple[int, ...], rng: np.random.Generator
) -> Means:
    """A pool that says nothing about anyone's data: Gaussian inputs with even or mean labels."""
    count, classes = 64, task_of(schema).outputs
    x = _normal((count, *shape), rng)
    are_frequencies = schema.kind == "text" and not experiment.method.layer
    y = torch.full((count, classes), 0.0 if schema.target else 1 / classes)
    return Means(x.softmax(-1) if are_frequencies else x, y)


def _normal(shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(tuple(shape), dtype=np.float32))
