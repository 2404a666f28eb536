"""From an experiment to its method."""

from collections.abc import Callable
from functools import partial

from fedmix_common.experiment import Experiment
from fedmix_common.experiment.learning import Means
from fedmix_common.methods.alone import Alone
from fedmix_common.methods.base import Method
from fedmix_common.methods.custom import MethodFile
from fedmix_common.methods.hidden import HiddenMixing
from fedmix_common.methods.mixing import FedMix, GlobalMix, LocalMix, Mixing, NaiveMix
from fedmix_common.methods.rehearsal import OwnSpread, Rehearsal, RestoredSpread, SignedSpread
from fedmix_common.methods.scaffold import Scaffold


def make_method(experiment: Experiment, file: MethodFile | None = None) -> Method:
    """It never imports a custom method: the caller passes its `file`."""
    method = file.make(experiment.method.options) if file else _built_in(experiment)
    return Scaffold(method, experiment.train) if experiment.aggregate.scaffold else method


def _built_in(experiment: Experiment) -> Method:
    """FedProx's term belongs to the optimiser, and `pooled` to the partition."""
    keys, logit_adjust = experiment.method, experiment.train.logit_adjust
    if keys.name in ("fedavg", "fedprox", "pooled"):
        return Mixing(logit_adjust=True) if logit_adjust else Method()
    if keys.name == "alone":
        return Alone(logit_adjust=logit_adjust)
    kinds: dict[str, Callable[..., Mixing]] = {
        "localmix": LocalMix,
        "globalmix": GlobalMix,
        "naivemix": NaiveMix,
        "fedmix": partial(FedMix, expand=keys.expand),
    }
    mixing = kinds[keys.name](keys.lam, keys.layer, logit_adjust, _rehearsal(experiment.means))
    return HiddenMixing(mixing) if keys.layer else mixing


def _rehearsal(means: Means) -> Rehearsal | None:
    if not means.rehearse:
        return OwnSpread(means.rehearse_centres) if means.rehearse_centres else None
    if means.kind == "centres":
        return SignedSpread(means.rehearse)
    return RestoredSpread(means.rehearse, int(means.group_size) * int(means.fold))
