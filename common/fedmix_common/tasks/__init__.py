"""What a model is to predict. Training, means and scores know targets only through a task."""

from fedmix_common.data.schema import DataSchema
from fedmix_common.tasks.base import Score, Task, pooled
from fedmix_common.tasks.classification import Classification

__all__ = ["Classification", "Score", "Task", "pooled", "task_of"]


def task_of(schema: DataSchema) -> Task:
    return Classification(len(schema.classes))
