"""Federated learning over gRPC, with FedMix for skewed clients."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedmix.exporting import export
    from fedmix.hosting import serve
    from fedmix.inference import evaluate, load_model, predict
    from fedmix.joining import join
    from fedmix.own_loop import fedmix_loss, make_means
    from fedmix.planning import RunResult
    from fedmix.running import run
    from fedmix_client.site.policy import SitePolicy
    from fedmix_common.errors import FedmixError
    from fedmix_common.experiment import Experiment, load_experiment
    from fedmix_common.methods.base import Method, replayable

__all__ = [
    "Experiment",
    "FedmixError",
    "Method",
    "RunResult",
    "SitePolicy",
    "evaluate",
    "export",
    "fedmix_loss",
    "join",
    "load_experiment",
    "load_model",
    "make_means",
    "predict",
    "replayable",
    "run",
    "serve",
]

# Imported on first use, so that the command line and workers start without waiting for torch.
_HOMES = {
    "Experiment": "fedmix_common.experiment",
    "FedmixError": "fedmix_common.errors",
    "Method": "fedmix_common.methods.base",
    "RunResult": "fedmix.planning",
    "SitePolicy": "fedmix_client.site.policy",
    "evaluate": "fedmix.inference",
    "export": "fedmix.exporting",
    "fedmix_loss": "fedmix.own_loop",
    "join": "fedmix.joining",
    "load_experiment": "fedmix_common.experiment",
    "load_model": "fedmix.inference",
    "make_means": "fedmix.own_loop",
    "predict": "fedmix.inference",
    "replayable": "fedmix_common.methods.base",
    "run": "fedmix.running",
    "serve": "fedmix.hosting",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedmix' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
