"""What every engine is asked to do, and the part that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping

from torch import Tensor, nn

from fedmix_client.engines.replica import Job, Replica, Trained
from fedmix_client.engines.weights import copy_by_name, tensors_of

Deliver = Callable[[Job, Trained], None]


class Engine(ABC):
    """Trains any client from the loaded weights. No result depends on what was trained before."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        # With the buffers outside the state_dict, which must not pass between clients either.
        self.weights = {
            name: own.detach().clone() for name, own in tensors_of(replica.model).items()
        }

    @abstractmethod
    def train(self, jobs: Iterable[Job], deliver: Deliver, interrupted: Callable[[], bool]) -> None:
        """Train each job, and deliver the results as they come."""

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Set some of the weights that clients start from."""
        copy_by_name(self.weights, tensors)

    def model_with(self, local: Mapping[str, Tensor]) -> nn.Module:
        """The model at the loaded weights and a client's own, until the next job."""
        self.replica.restore({**self.weights, **local})
        return self.replica.model
