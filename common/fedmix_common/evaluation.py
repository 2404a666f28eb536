"""A model's outputs and score on records that it does not train on."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fedmix_common.data.records import Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.memory import passes
from fedmix_common.models.outputs import as_logits
from fedmix_common.tasks import Score, Task, task_of

_VALUES_A_BATCH = 2**18  # keeps a batch's activations near the CPU's cache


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


def evaluate(
    model: nn.Module, schema: DataSchema, subset: Subset, task: Task | None = None
) -> Score:
    task = task or task_of(schema)
    return task.score(outputs_of(model, schema, subset), subset.records.y[subset.rows])


def outputs_of(model: nn.Module, schema: DataSchema, subset: Subset) -> Tensor:
    none = torch.empty(0, task_of(schema).outputs)
    return torch.cat([none, *(logits_of(model, schema, subset) if subset else ())])
