"""The report of one run."""

from collections.abc import Mapping

from fedmix.report.bars import Chart, cost_charts, score_charts
from fedmix.report.curves import draw_curves, history_of
from fedmix.report.images import heat_map, mean_tiles
from fedmix.report.rendering import render
from fedmix_common.figures import Metric
from fedmix_server.progress.status_file import read_status
from fedmix_server.storage.details import ClassScores, Split
from fedmix_server.storage.metrics import SiteScore
from fedmix_server.storage.run_folder import RunFolder


def run_page(folder: RunFolder) -> str:
    info, rounds = folder.info(), list(folder.metrics)
    schema, split, means = info.data_schema, folder.details.split(), folder.details.means()
    classes = schema.classes if schema else ()
    status, tables = read_status(folder.path), folder.details.class_scores()
    if tables and tables.round != (status.best_round or status.round):  # extended since
        tables = None
    by_class, metric = _by_class(tables) if tables else {}, status.headline
    return render(
        "run",
        name=folder.path.resolve().name,
        status=status,
        classes=classes,
        tables=tables or status.score,
        curves=draw_curves([[history_of(rounds, metric)]], metric) if rounds else None,
        heat_map=heat_map(split, classes) if split and classes else None,
        tiles=mean_tiles(means, schema) if means and schema else [],
        by_class=score_charts({classes[index]: value for index, value in by_class.items()}),
        by_client=score_charts(_by_client(split, by_class) if split else {}),
        by_site=_client_charts(status.score.sites if status.score else {}, metric),
        personal=_client_charts(rounds[-1].personal if rounds else {}, metric),
        costs=cost_charts(rounds),
        settings=folder.experiment().resolved(),
        platforms=info.platforms,
    )


def _by_class(scores: ClassScores) -> dict[int, float]:
    pairs = enumerate(zip(scores.correct, scores.records, strict=True))
    return {index: correct / records for index, (correct, records) in pairs if records}


def _by_client(split: Split, by_class: dict[int, float]) -> dict[str, float]:
    """An estimate, which needs no held-out records: weigh the classes as each client holds them."""
    accuracies = {}
    for name, counts in split.clients.items():
        if tested := {index: count for index, count in counts.items() if index in by_class}:
            correct = sum(count * by_class[index] for index, count in tested.items())
            accuracies[name] = correct / sum(tested.values())
    return accuracies


def _client_charts(scores: Mapping[str, SiteScore], metric: Metric) -> list[Chart]:
    """Without the clients whose records do not define the metric."""
    values = {client: getattr(score, metric) for client, score in scores.items()}
    return score_charts({name: own for name, own in values.items() if own is not None}, metric)
