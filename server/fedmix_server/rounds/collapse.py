"""Notices a model that had learned and has fallen back to guessing."""

import math
from statistics import median_high

from fedmix_common.errors import DivergedError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.advice import likely_cause
from fedmix_common.figures import Metric, label_of, shown
from fedmix_server.storage.metrics import RoundMetrics

_LEARNED = 0.15  # the headline's gain over guessing, before a fall can count as a collapse
_PATIENCE = 10  # evaluations in a row, since accuracy swings widely on skewed clients


class CollapseWatch:
    def __init__(self, experiment: Experiment) -> None:
        self.last_good_round = 0
        self._experiment = experiment
        self._metric: Metric = "accuracy"
        self._guessing = 0.0
        self._best_gain = 0.0
        self._fallen = 0

    def observe(self, metrics: RoundMetrics) -> None:
        metric = metrics.headline
        value, chance = metrics.value(metric), metrics.chance(metric)
        if value is None:
            return
        guessing, error = chance or (0.0, 0.0)
        if metrics.tested_at == "sites":  # so that no one site's word can stop the run
            each = [getattr(own, metric) for own in metrics.sites.values()]
            value = median_high([own for own in each if own is not None] or [value])
            error *= math.sqrt(len(each))
            if metric == "accuracy" and metrics.classes:
                guessing = 1 / metrics.classes
        gain, self._metric, self._guessing = value - guessing, metric, guessing
        # The AUC of a few positives, or the R squared of a few records, is often high by luck.
        if metric == "accuracy" or gain >= _LEARNED + 3 * error:
            self._best_gain = max(self._best_gain, gain)
        has_learned = self._best_gain >= _LEARNED
        if not has_learned or gain >= self._best_gain / 2:
            self.last_good_round = metrics.round
        self._fallen = self._fallen + 1 if has_learned and gain < self._best_gain / 10 else 0

    def check(self) -> None:
        if self._fallen >= _PATIENCE:
            metric, best = self._metric, self._best_gain + self._guessing
            raise DivergedError(
                f"Training collapsed: {label_of(metric)} had reached {shown(metric, best)}, "
                f"but has been near guessing ({shown(metric, self._guessing)}) for {_PATIENCE} "
                "evaluations. " + likely_cause(self._experiment)
            )
