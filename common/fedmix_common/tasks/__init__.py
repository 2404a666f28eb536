"""What a model is to predict. Training, means and scores know targets only through a task."""

from fedmix_common.data.schema import DataSchema
from fedmix_common.tasks.base import Score, Task, pooled
from fedmix_common.tasks.classification import Classification
from fedmix_common.tasks.regression import Regression

__all__ = ["Classification", "Regression", "Score", "Task", "pooled", "task_of"]


def task_of(schema: DataSchema) -> Task:
    if schema.target:
        return Regression(*schema.target)
    return Classification(len(schema.classes), schema.classes)
