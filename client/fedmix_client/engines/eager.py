"""The plain PyTorch loop. `Method.train` runs over the batches, and `take_step` trains on one."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from fedmix_client.engines.engine import Deliver, Engine
from fedmix_client.engines.replica import Job, LocalRound, Replica
from fedmix_common.methods.context import Loss, StepContext
from fedmix_common.methods.custom import HookError
from fedmix_common.seeds import seeded_torch


class EagerEngine(Engine):
    def train(self, jobs: Iterable[Job], deliver: Deliver, interrupted: Callable[[], bool]) -> None:
        with seeded_torch(0, self.replica.device):  # jobs seed themselves; this spares the caller
            for job in jobs:
                local = LocalRound(self.replica, job, self.weights, take_step, interrupted)
                extras = job.method.train(self.replica.model, local.batches, local.client)
                deliver(job, local.finish(extras))


def take_step(replica: Replica, client: StepContext, loss_of: Loss, x: Tensor, y: Any) -> Tensor:
    with replica.arithmetic():
        loss = loss_of(replica.model, x, y, client)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise HookError("loss", f"it must return a tensor of one number, not {found}.")
    if loss.requires_grad:
        loss.backward()
    elif replica.experiment.method.is_custom:  # ours may mix above the last trained layer
        raise HookError("loss", "no gradient leads from it to the model.")
    proximal_term = replica.optimiser.step()
    loss = loss.detach().squeeze()
    return loss if proximal_term is None else loss + proximal_term
