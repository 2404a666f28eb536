"""The experiment: every value that decides a run's result."""

from fedmix_common.experiment.loading import load_experiment, parse_settings, preset_names
from fedmix_common.experiment.schema import Experiment

__all__ = ["Experiment", "load_experiment", "parse_settings", "preset_names"]
