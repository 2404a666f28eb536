"""How a site would spend its budget, found by charging a copy of its account."""

from collections.abc import Iterator

import numpy as np

from fedmix_client.budget.shares import SHARES, Release
from fedmix_client.budget.site import BudgetSite
from fedmix_common.accountant import sampling_of
from fedmix_common.data.backbone import Backbone
from fedmix_common.data.files.describing import own_schema
from fedmix_common.data.histograms import most_histograms
from fedmix_common.data.schema import DataSchema
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.auto import choices_for, for_head, with_choices
from fedmix_common.pretrained.forms import on_backbone
from fedmix_common.tasks.noisy_scores import scored_rounds


def plan_of(site: BudgetSite, experiment: Experiment, backbone: Backbone | None) -> Iterator[str]:
    """Lines for the owner of a dry site. They take the other sites to be like this one."""
    spending = site.spending
    layout = on_backbone(own_schema(site.describe(), experiment.data), backbone, tuned=False)
    layout = layout.model_copy(update={"records": site.records * experiment.partition.clients})
    yield f"Privacy budget: {spending.budget}. Spent so far: epsilon {site.spent_before():.2f}."
    yield "The plan, with noise in units of the most that one record adds:"
    histograms: list[Release] = ["histograms"]
    centres: list[Release] = ["class centres"] if experiment.shares_centres else []
    for index, what in enumerate(histograms * most_histograms(layout) + centres):
        spending.release(what, f"preview {index}", np.zeros(1))
    for what in SHARES:
        if times := spending.asked.count(what):
            again = f", {times} times" if times > 1 else ""
            yield f"  {what}: noise {spending.noise_of(what):.3g}{again}"
    if experiment.model.is_tuned and not experiment.model.weights:
        yield from _rounds(site, for_head(experiment), layout, "the head's ")
    yield from _rounds(site, experiment, layout, "")
    yield f"After the run, epsilon {spending.spent():.2f} is spent. No training loss is sent."


def _rounds(
    site: BudgetSite, experiment: Experiment, layout: DataSchema, whose: str
) -> Iterator[str]:
    experiment = with_choices(experiment, choices_for(experiment, layout))
    rate, steps = sampling_of(experiment.train, site.records)
    rounds, share, scored = experiment.rounds, experiment.privacy.share, scored_rounds(experiment)
    noise = site.spending.charge_round(
        "training", rate, steps, rounds, rounds, share, is_whole=True
    )
    yield (
        f"  {whose}updates: noise {noise:.3g}, in {rounds * steps} steps over {rounds} rounds, "
        f"each on {rate:.1%} of the records"
    )
    times = len(scored)
    noise = site.spending.charge_round("held-out", 1.0, 1, times, times, share, is_whole=True)
    yield (
        f"  {whose}scores: noise {noise:.3g}, after rounds {', '.join(map(str, scored))}. Held-out "
        "records are in nothing else, so they have the whole budget again"
    )
