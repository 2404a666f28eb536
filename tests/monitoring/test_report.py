import shutil
from pathlib import Path
from statistics import fmean, stdev

import pytest

import fedmix
from fedmix.report import report_on, write_report
from fedmix.report.bars import score_charts
from fedmix_common.errors import InputError
from fedmix_server.storage.run_folder import RunFolder
from support.federation import linear, small
from support.pages import AWKWARD, text_of, train_pictures
from support.sites import sites_experiment, three_sites

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "run-format-1"


def test_a_benchmarks_report_has_every_part_and_its_names_stay_text(lab):
    folder = train_pictures(lab)
    page = write_report(folder).read_text()
    text, scores = text_of(page), folder.details.class_scores()
    assert sum(scores.correct) / sum(scores.records) == list(folder.metrics)[-1].accuracy
    accuracies = [hits / n for hits, n in zip(scores.correct, scores.records, strict=True)]
    for name, accuracy in zip(folder.schema().classes, accuracies, strict=True):
        assert name in AWKWARD and f"{name} {accuracy:.1%}" in text
    for client, counts in folder.details.split().clients.items():
        mix = fmean([accuracies[index] for index in counts], counts.values())
        assert f"{client} {mix:.1%}" in text
    assert "5 clients, with 17 to 17 records" in text and "Updates, from workers" in text
    assert page.count("data:image/png") == 1 + len(AWKWARD) and AWKWARD[0] not in page


def test_time_and_bytes_add_up(lab):
    folder = lab.train(small({"model.name": "custom", "clients_per_round": 1}), model=linear)
    first, second = folder.metrics
    model, means = 4 * (64 * 10 + 10), 4 * 5 * (64 + 10)
    assert second.tensor_bytes == {"model": model, "update": model}
    assert first.tensor_bytes["pool"] >= first.tensor_bytes["means"] >= means
    assert set(second.phase_seconds) == {"train", "aggregate", "record"}
    assert sum(first.phase_seconds.values()) <= first.wall_seconds


@pytest.mark.parametrize("settings", [{"means.group_size": 2}, {"means.grouping": "class"}])
def test_means_that_could_show_ones_own_records_are_not_stored(lab, settings):
    assert train_pictures(lab, settings).details.means() is None


def test_a_sites_run_stores_only_pooled_counts_and_shows_each_sites_score(lab):
    server = lab.serve(sites_experiment())
    for name, path in three_sites(lab.root).items():
        server.worker(name=name, data=path)
    folder = server.finished()
    text = text_of(write_report(folder).read_text())
    assert folder.details.split() is None and "Who holds" not in text
    assert sum(folder.details.class_scores().records) == 120 and "by class" in text
    for site, score in folder.delivered_metrics().sites.items():
        assert f"{site} {score.accuracy:.1%}" in text


def test_many_accuracies_become_a_distribution_and_the_lowest():
    tenths, lowest = score_charts({f"c{n}": 1 - n / 1000 for n in range(1000)})
    assert sum(int(bar.text) for bar in tenths.bars) == 1000
    assert [bar.label for bar in lowest.bars[:2]] == ["c999", "c998"]


def test_a_folder_of_format_1_is_reported_without_being_touched(tmp_path):
    before = sorted(FORMAT_1.rglob("*"))
    text = text_of(report_on([FORMAT_1], tmp_path / "old.html").read_text())
    assert "Round 3 of 3 : accuracy 42.3%" in text and "Finished" in text
    assert sorted(FORMAT_1.rglob("*")) == before


def test_a_comparison_has_the_spread_over_finished_seeds(lab):
    folders = [lab.train(small({"seed": seed}), f"sweep/fedmix/seed-{seed}") for seed in range(3)]
    folders.pop().update(state="diverged")
    other = lab.train(small({"method.name": "fedavg"}), "sweep/fedavg/seed-0")
    shutil.copytree(other.path, lab.root / "sweep" / "repeat")
    page = report_on([lab.root / "sweep"])
    text = text_of(page.read_text())
    ends = [100 * list(folder.metrics)[-1].accuracy for folder in folders]
    assert page == lab.root / "sweep" / "report.html"
    assert f"Seed 2: diverged after round 2 2 of 3 {fmean(ends):.1f} ± {stdev(ends):.1f}" in text
    assert "fedavg 1 " in text and "repeat 1 " in text and "method.name=fedavg" in text
    assert "method.lam=" not in text


def test_a_run_with_no_rounds_has_a_report_and_an_empty_folder_is_refused(lab):
    with pytest.raises(InputError, match="none under it"):
        report_on([lab.root])
    lab.serve(small()).running.stop()
    assert "Round 0 of 2 Stopped" in text_of(report_on([lab.root / "run"]).read_text())


def test_a_report_that_cannot_be_written_does_not_lose_the_run(tmp_path, caplog):
    def block_the_report(metrics):
        (tmp_path / "report.html").mkdir(exist_ok=True)

    result = fedmix.run(small(), out=tmp_path, model=linear, on_round=block_the_report)
    assert RunFolder(result.folder).info().state == "finished"
    assert "the report was not written" in caplog.text
