"""A run that has no privacy budget takes on its sites'."""

from collections.abc import Mapping

from fedmix_common.data.names import listed
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment, load_experiment
from fedmix_common.wire import fedmix_pb2 as pb


class BudgetWanted(Exception):
    """The coordinator must start again, since a budget changes the defaults and every sum."""

    port = 0  # that workers were told

    def __init__(self, budgets: Mapping[str, pb.Budget]) -> None:
        self.sites = listed(sorted(budgets))
        # The loosest, since each site keeps to its own.
        self.keys = {
            "privacy.epsilon": max(each.epsilon for each in budgets.values()),
            "privacy.delta": max(each.delta for each in budgets.values()),
        }

    def applied_to(self, experiment: Experiment) -> Experiment:
        try:
            return load_experiment(experiment, self.keys)
        except InputError as error:
            raise InputError(
                f"The privacy budget of {self.sites} does not suit this experiment. {error}"
            ) from None
