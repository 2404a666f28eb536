"""Which key to change when training has diverged."""

from fedmix_common.experiment.schema import Experiment


def likely_cause(experiment: Experiment) -> str:
    method = experiment.method
    if method.name == "fedmix" and method.expand == "loss":
        return (
            'The likely cause is method.expand = "loss", which has no lower bound: '
            'use "logits", or a smaller method.lam.'
        )
    if experiment.means.noise or experiment.means.epsilon:
        return "The likely cause is the noise on the means: lower method.lam, or use less noise."
    return (
        f"The likely cause is too high a learning rate: lower train.lr ({experiment.train.lr:g}), "
        "and check the data for extreme values."
    )
