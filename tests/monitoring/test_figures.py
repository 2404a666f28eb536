import pytest
import torch

from fedmix import load_experiment, wording
from fedmix.cli.result import print_result
from fedmix.monitoring.prometheus import exposition
from fedmix.planning import RunResult
from fedmix.report import report_on
from fedmix.sweep.spec import Cell, Row, Sweep
from fedmix.sweep.table import Table
from fedmix_common.data.schema import DataSchema
from fedmix_common.tasks import Classification, Regression
from fedmix_server.progress.status_file import read_status
from fedmix_server.storage.metrics import RoundMetrics, SiteScore
from fedmix_server.storage.run_folder import RunFolder

EXPERIMENT = load_experiment("demo", {"rounds": 9})


def risks(skill, positives=30):
    y = (torch.arange(1000) < positives).long()
    logits = torch.stack([torch.zeros(1000), skill * y - 4.0], 1)
    return Classification(2, ("no", "yes")).score(logits, y)


def values(skill):
    y = torch.tensor([-1.0, 1.0] * 50)
    return Regression(100, 10).score(skill * y[:, None], y)


def stopped_early(path, *scores):
    """A finished run whose best round is its first."""
    folder, classes = RunFolder(path), getattr(scores[0].task, "classes", ())
    schema = DataSchema(kind="array", input_shape=(1,), classes=classes)
    with folder.opened(EXPERIMENT, ""):
        for number, score in enumerate(scores, 1):
            metrics = RoundMetrics(
                round=number,
                best_round=1,
                loss=1,
                seconds=1,
                clients=1,
                participants=[],
                workers=[],
            )
            metrics.sites = {"north": SiteScore(records=score.records, **score.figures())}
            metrics.set_score(score.at(score.best_threshold()), "sites")
            folder.metrics.append(metrics)
        folder.update(state="finished", data_schema=schema)
    return path


def test_a_rare_class_has_auc_and_recall_of_the_best_round_as_its_headline(tmp_path, capsys):
    run = stopped_early(tmp_path / "run", risks(2), risks(0))
    print_result(RunResult(run))
    assert capsys.readouterr().out.startswith(
        "Finished 2 rounds with AUC 1.000 and recall 100.0% of 'yes' at specificity 100.0% on "
        "1,000 held-out records (north), against AUC 0.5 for guessing. The model is that of "
        "round 1, the best in validation. The model is in"
    )
    assert b'fedmix_score{metric="auc"} 1.0' in exposition(read_status(run))
    page = report_on([run]).read_text()
    assert all(part in page for part in ("Confusion matrix", "AUC by site", "Finished early"))


@pytest.mark.parametrize(
    ("score", "caveat"),
    [
        (risks(0), "no better than guessing (AUC 0.5)"),
        (values(0), "no better than guessing (R squared 0 and RMSE 10)"),
        (risks(2, positives=0), "no record of the class 'yes'"),
        (risks(2, positives=150), "but it ranks records with AUC 1.000"),
    ],
)
def test_caveats_suit_the_headline(tmp_path, score, caveat):
    (said,) = wording.caveats_of(read_status(stopped_early(tmp_path / "run", score)))
    assert caveat in said


def test_regression_reaches_reports_comparisons_and_sweeps(tmp_path):
    run = stopped_early(tmp_path / "a", values(0.5), values(0.1))
    assert "R squared 0.750 and RMSE 5 on" in report_on([run]).read_text()
    assert "0.750" in report_on([tmp_path]).read_text()
    rows = [Row("fedmix", {}, [Cell("a", EXPERIMENT)])]
    assert Table(Sweep(rows, None, 1), tmp_path).text().splitlines() == [
        "Method  R squared  Best round  Seeds",
        "fedmix  0.750      1           1",
    ]
    header, row = Table(Sweep(rows, 6, 1, "rmse"), tmp_path).csv().splitlines()
    figures = dict(zip(header.split(","), row.split(","), strict=True))
    assert (figures["rmse"], figures["rounds_to_target"]) == ("5.0", "1.0")
