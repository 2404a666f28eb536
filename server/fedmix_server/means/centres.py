"""From the sum of all clients' class centres to the pool that they train with."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional

from fedmix_common.data.class_sums import UNIT, enlarged
from fedmix_common.data.records import Means
from fedmix_common.data.schema import DataSchema

MOST_DEVIATIONS = 20.0  # every client trains on every mean, so a wild one would harm them all


def pool_of(total: Mapping[str, Tensor], schema: DataSchema) -> Means | None:
    """A row for each class that has records."""
    classes = (total["counts"] > 0).nonzero()[:, 0]
    if not len(classes):
        return None
    counts = total["counts"][classes].double()
    shares = (counts / counts.sum()).float()
    if schema.target:
        y, prior = _mean(total["labels"][classes], counts)[:, None], None
    else:
        y = functional.one_hot(classes, len(schema.classes)).float()
        prior = shares @ y
    if schema.kind == "text" and prior is not None:
        return Means(prior.expand(1, *schema.input_shape, -1), prior[None], prior)
    noise = (total["noise"][classes].clamp_min(0) / UNIT / counts**2).float()
    x = _denoised(_mean(total["inputs"][classes], counts), noise, shares)
    x = enlarged(x, schema.input_shape)
    behind = total["signed counts"][classes]
    owners, rows = (behind > 0).nonzero().T
    if not len(rows):
        return Means(x, y, prior, shares)
    spread = _mean(total["signed"][classes[owners], rows], behind[owners, rows].double().sqrt())
    return Means(x, y, prior, shares, spread, owners)


def _mean(sums: Tensor, counts: Tensor) -> Tensor:
    means = sums / (UNIT * counts).view(-1, *[1] * (sums.dim() - 1))
    return means.clamp_(-MOST_DEVIATIONS, MOST_DEVIATIONS).float()


def _denoised(x: Tensor, noise: Tensor, shares: Tensor) -> Tensor:
    """Pull each centre to the mean of all, by the share of its distance that is due to `noise`."""
    if not noise.all():
        return x
    values = x.flatten(1)
    overall = shares @ values
    variances = (values - overall).square().mean(1)
    signal = (shares @ (variances - (1 - shares) * noise)).clamp_min(0)
    return (overall + (signal / (signal + noise))[:, None] * (values - overall)).view_as(x)
