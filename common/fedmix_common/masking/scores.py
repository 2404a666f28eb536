"""A site's score as its part of a masked sum, and the headline that it tells openly."""

from collections.abc import Mapping

from torch import Tensor

from fedmix_common.masking.addend import Addend
from fedmix_common.tasks import Score, Task
from fedmix_common.tensors.flat import Layout, arrange
from fedmix_common.wire import fedmix_pb2 as pb

HEADLINE_FIGURES = ("accuracy", "auc", "r2", "rmse")


def score_layout(task: Task) -> Layout:
    return arrange(
        spec._replace(dtype="int64") if spec.name in task.counted else spec
        for spec in task.sums_layout
    )


def score_addend(score: Score) -> Addend:
    counted = score.task.counted
    sums = {name: own.long() if name in counted else own for name, own in score.sums.items()}
    return Addend(sums, score.records)


def score_of(task: Task, total: Mapping[str, Tensor]) -> Score:
    return task.score_from({name: own.double() for name, own in total.items()})


def headline_of(score: Score) -> pb.Headline:
    figures = {name: own for name, own in score.figures().items() if name in HEADLINE_FIGURES}
    return pb.Headline(figures=figures, below_chance=score.below_chance())
