"""Whether joining paid: the shared model against one that a site trains alone."""

import logging
from collections.abc import Callable

from fedmix_client.engines.engine import Engine
from fedmix_client.engines.replica import Job, Trained
from fedmix_common.data.records import Subset
from fedmix_common.evaluation import evaluate
from fedmix_common.figures import label_of, shown
from fedmix_common.methods.base import Method
from fedmix_common.tasks import Score
from fedmix_common.tensors.codec import pack, parameter_names, unpack
from fedmix_common.tensors.flat import FlatTensors
from fedmix_common.updates.state import GlobalState, advance

log = logging.getLogger("fedmix")
_PATIENCE = 20  # rounds
_FIGURES = ("auc", "accuracy", "r2", "rmse")
_A_TIE = 0.01  # of the loss


def compare_with_alone(
    make_engine: Callable[[], Engine],
    job: Job,
    validation: Subset,
    test: Subset,
    shared: Score,
    interrupted: Callable[[], bool],
) -> None:
    if not test:
        log.info("This site holds out too few records to tell whether joining paid.")
        return
    engine = make_engine()
    engine.load(unpack(_train_alone(engine, job, validation, interrupted)))
    alone = evaluate(engine.model_with({}), engine.replica.schema, test)
    verdict = "made little difference here"
    if abs(shared.loss - alone.loss) > _A_TIE * alone.loss:
        verdict = "paid" if shared.loss < alone.loss else "did not pay here"
    log.info(
        "Joining %s. On this site's %d held-out records, the shared model has %s. One trained on "
        "this site's records alone has %s.",
        *(verdict, shared.records, _figures(shared), _figures(alone)),
    )


def _train_alone(
    engine: Engine, job: Job, validation: Subset, interrupted: Callable[[], bool]
) -> FlatTensors:
    """As a federation of one would, on the plain loss, for at most the run's rounds."""
    experiment, model = engine.replica.experiment, engine.replica.model
    state, parameters = GlobalState(0, pack(model.state_dict())), parameter_names(model)
    results: list[Trained] = []
    while state.round < job.round and not state.has_stalled(_PATIENCE):
        lr = job.train.lr_in(state.round + 1, experiment.rounds)
        own = Job(job.client, state.round + 1, job.subset, Method(), job.train, lr)
        engine.load(unpack(state.weights))
        engine.train([own], lambda _, trained: results.append(trained), interrupted)
        trained = pack(results.pop().model.state_dict(), state.weights.layout)
        state = advance(state, trained, parameters, experiment.aggregate)
        if validation:
            candidate = engine.model_with(unpack(state.candidate))
            score = evaluate(candidate, engine.replica.schema, validation)
            state = state.validated(score.loss, score.records)
    return state.delivered


def _figures(score: Score) -> str:
    figures = score.figures()
    known = [key for key in _FIGURES if figures.get(key) is not None]
    parts = [f"{label_of(key)} {shown(key, figures[key])}" for key in known]
    return ", ".join([*parts, f"loss {score.loss:.3f}"])
