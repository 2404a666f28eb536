"""A model's score on held-out records, as totals that can be added across sites."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedmix_common.data.records import Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.memory import passes
from fedmix_common.models.outputs import as_logits

_VALUES_A_BATCH = 2**18  # keeps a batch's activations near the CPU's cache


@dataclass(frozen=True)
class Score:
    records: int
    correct: int
    loss_sum: float
    # These stay on the machine that scored: a site sends only the totals.
    records_by_class: tuple[int, ...] = field(default=(), repr=False)
    correct_by_class: tuple[int, ...] = field(default=(), repr=False)

    @property
    def accuracy(self) -> float:
        return self.correct / self.records

    @property
    def loss(self) -> float:
        return self.loss_sum / self.records


def pooled(scores: Iterable[Score]) -> Score:
    parts = list(scores)
    return Score(
        sum(part.records for part in parts),
        sum(part.correct for part in parts),
        sum(part.loss_sum for part in parts),
    )


@torch.no_grad()
def logits_of(model: nn.Module, schema: DataSchema, subset: Subset) -> Iterator[Tensor]:
    """The model's logits for the records, a batch at a time, on the CPU."""
    model.eval()
    device = next(model.parameters()).device
    batch_size = min(128, max(8, _VALUES_A_BATCH // torch.Size(schema.input_shape).numel()))
    batch_size *= 1 if device.type == "cpu" else 8
    layout = None
    for rows in subset.rows.split(batch_size):
        x = schema.standardise(subset.records.x[rows].to(device)).contiguous()
        layout = layout or _fastest_layout(model, x[:2])
        yield as_logits(model(x.to(memory_format=layout))).float().cpu()


def _fastest_layout(model: nn.Module, sample: Tensor) -> torch.memory_format:
    """Convolutions and pooling are faster with channels last, but a model may assume otherwise."""

    def agrees() -> bool:  # a `view` raises instead
        moved = as_logits(model(sample.to(memory_format=torch.channels_last, copy=True)))
        return torch.allclose(moved, as_logits(model(sample.clone())), rtol=1e-3, atol=1e-4)

    return torch.channels_last if sample.dim() == 4 and passes(agrees) else torch.preserve_format


def evaluate(model: nn.Module, schema: DataSchema, subset: Subset) -> Score:
    if not len(subset):
        return Score(0, 0, 0.0)
    logits = torch.cat(list(logits_of(model, schema, subset)))
    labels = subset.records.y[subset.rows]
    loss_sum = functional.cross_entropy(logits, labels, reduction="sum")
    hits = labels[logits.argmax(1) == labels]
    by_class = (tuple(y.bincount(minlength=len(schema.classes)).tolist()) for y in (labels, hits))
    return Score(len(labels), len(hits), float(loss_sum), *by_class)
