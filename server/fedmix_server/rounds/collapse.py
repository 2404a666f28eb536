"""Notices a model that had learned and has fallen back to guessing."""

from fedmix_common.errors import DivergedError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.advice import likely_cause

_LEARNED = 0.15  # accuracy above guessing, before a fall can count as a collapse
_PATIENCE = 10  # evaluations in a row, since accuracy swings widely on skewed clients


class CollapseWatch:
    def __init__(self, experiment: Experiment, guessing: float) -> None:
        self.last_good_round = 0
        self._experiment = experiment
        self._guessing = guessing
        self._best_gain = 0.0
        self._fallen = 0

    def observe(self, round_number: int, accuracy: float | None) -> None:
        if accuracy is None:
            return
        gain = accuracy - self._guessing
        self._best_gain = max(self._best_gain, gain)
        has_learned = self._best_gain >= _LEARNED
        if not has_learned or gain >= self._best_gain / 2:
            self.last_good_round = round_number
        self._fallen = self._fallen + 1 if has_learned and gain < self._best_gain / 10 else 0

    def check(self) -> None:
        if self._fallen >= _PATIENCE:
            raise DivergedError(
                f"Training collapsed: accuracy had reached {self._best_gain + self._guessing:.1%}, "
                f"but has been near guessing ({self._guessing:.1%}) for {_PATIENCE} evaluations. "
                + likely_cause(self._experiment)
            )
