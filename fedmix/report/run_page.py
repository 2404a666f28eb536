"""The report of one run."""

from collections.abc import Sequence

from fedmix.report.bars import accuracy_charts, cost_charts
from fedmix.report.curves import draw_curves, history_of
from fedmix.report.images import heat_map, mean_tiles
from fedmix.report.rendering import render
from fedmix_server.progress.status_file import read_status
from fedmix_server.storage.details import Split
from fedmix_server.storage.metrics import RoundMetrics
from fedmix_server.storage.run_folder import RunFolder


def run_page(folder: RunFolder) -> str:
    info, rounds = folder.info(), list(folder.metrics)
    schema, split, means = info.data_schema, folder.details.split(), folder.details.means()
    classes = schema.classes if schema else ()
    by_class = _by_class(folder, len(rounds))
    return render(
        "run",
        name=folder.path.resolve().name,
        status=read_status(folder.path),
        curves=draw_curves([[history_of(rounds)]]) if rounds else None,
        heat_map=heat_map(split, classes) if split and classes else None,
        tiles=mean_tiles(means, schema) if means and schema else [],
        by_class=accuracy_charts({classes[index]: value for index, value in by_class.items()}),
        by_client=accuracy_charts(_by_client(split, by_class) if split else {}),
        by_site=accuracy_charts(_by_site(rounds)),
        personal=accuracy_charts(
            {c: s.accuracy for m in rounds[-1:] for c, s in m.personal.items()}
        ),
        costs=cost_charts(rounds),
        settings=folder.experiment().resolved(),
        platforms=info.platforms,
    )


def _by_class(folder: RunFolder, last_round: int) -> dict[int, float]:
    scores = folder.details.class_scores()
    if not scores or scores.round != last_round:  # the run has been extended since
        return {}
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


def _by_site(rounds: Sequence[RoundMetrics]) -> dict[str, float]:
    latest = next((metrics.sites for metrics in reversed(rounds) if metrics.sites), {})
    return {site: score.accuracy for site, score in latest.items()}
