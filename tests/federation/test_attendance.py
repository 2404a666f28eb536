"""Which sites a run is made of, and what it says when one is missing."""

import shutil
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import fedmix
from fedmix import wording
from fedmix.cli.result import print_result
from fedmix.report import try_report, write_report
from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.site import Site
from fedmix_common.errors import ConflictError, InputError
from fedmix_common.storage import state_dir
from fedmix_common.wire.address import Address
from fedmix_server.progress.status_file import read_status
from support.federation import eventually, model_hash, small
from support.sites import UNMASKED, join_all, sites_experiment, three_sites, write_site

EVERYONE = ["east", "north", "west"]


@pytest.fixture
def data(tmp_path):
    return three_sites(tmp_path)


def finish(lab, data, settings=None, **changes):
    server = lab.serve(sites_experiment(settings), **changes)
    join_all(server, data)
    return server.finished()


def waits_for(server, words):
    return eventually(lambda: words in (read_status(server.folder.path).waiting_for or ""))


def last_line(folder, capsys):
    print_result(fedmix.RunResult(folder.path))
    return capsys.readouterr().out


def lose_west(lab, data, settings, **options):
    """A run that is waiting for west, which left after round 2 or 3."""
    reached, has_left = threading.Event(), threading.Event()

    def pause(metrics):
        if metrics.round == 2:
            reached.set()
            has_left.wait(60)

    server = lab.serve(sites_experiment(settings), on_round=pause)
    *_, west = join_all(server, data, **options)
    assert reached.wait(60)
    west.stop()
    has_left.set()
    waits_for(server, "west to return")
    return server


def test_a_run_waits_for_a_site_that_left_and_loses_nothing(lab, data, seeded_sites):
    settings = {"rounds": 6, "sites.deadline": 0.1}
    server = lose_west(lab, data, settings)
    waits_for(server, "--set sites.quorum=2, and each site with --min-sites 2")
    server.worker(name="west", data=data["west"])
    folder = server.finished()
    assert [(m.participants, sorted(m.sites)) for m in folder.metrics] == [(EVERYONE,) * 2] * 6
    assert model_hash(folder.path) == model_hash(finish(lab, data, settings, name="calm").path)


def test_a_lower_quorum_goes_on_and_everything_names_the_absent_site(lab, data, capsys):
    settings = {"rounds": 6, "stopping.holdout": 0}  # so that the last round is delivered
    server = lose_west(lab, data, settings, policy=SitePolicy(min_sites=2))
    server.running.stop()
    since = server.folder.checkpoints.rounds()[-1] + 1
    lowered = sites_experiment(settings | {"sites.quorum": 2})
    folder = lab.serve(lowered, listen=Address.parse(server.invite.address)).finished()
    status = read_status(folder.path)
    assert status.attendance.absent_since == {"west": since}
    for text in last_line(folder, capsys), write_report(folder).read_text():
        assert f"west has been absent since round {since}." in text
        assert "on 80 held-out records (east, north)" in text
        assert "The score leaves out west." in text


def test_a_site_that_never_came_is_counted(lab, data, capsys):
    del data["west"]
    folder = finish(lab, data, {"sites": {"quorum": 2, "deadline": 2.0}})
    assert "1 site never joined." in last_line(folder, capsys)


def test_a_sampled_cohort_still_waits_for_whoever_was_drawn(lab, data, seeded_sites):
    settings = {"rounds": 8, "clients_per_round": 2}
    server = lose_west(lab, data, settings)
    server.worker(name="west", data=data["west"])
    folder = server.finished()
    assert not wording.caveats_of(read_status(folder.path))
    assert model_hash(folder.path) == model_hash(finish(lab, data, settings, name="calm").path)


def test_an_extension_waits_for_a_late_site_and_keeps_the_finished_model(lab, data):
    finished = finish(lab, data, {"rounds": 1}).weights()
    server = lose_west(lab, data, {"rounds": 9})
    assert all(torch.equal(own, finished[name]) for name, own in server.folder.weights().items())
    server.running.stop()


@pytest.mark.parametrize(
    ("name", "seed", "message"),
    [
        ("south", 7, "'south' is not one of this run's sites, which are 'east', 'north', 'west'"),
        ("west", 7, "'west' has other records than it began this run with"),
        ("south", 2, "'south' holds the same records as 'west'"),
    ],
)
def test_a_resumed_run_refuses_other_sites(lab, data, name, seed, message):
    finish(lab, data, {"rounds": 1})
    server = lab.serve(sites_experiment())
    with pytest.raises(ConflictError, match=message):
        server.worker(name=name, data=write_site(lab.root / "new.npz", [2, 3], seed)).result()
    join_all(server, data)
    assert [each.participants for each in server.finished().metrics] == [EVERYONE] * 3


def test_a_resumed_run_refuses_another_test_set(lab, data):
    settings = {"data.path": str(write_site(lab.root / "test.npz", [0, 1, 2, 3], seed=8))}
    folder = finish(lab, data, settings)
    write_site(lab.root / "test.npz", [0, 1, 2, 3], seed=9)
    with pytest.raises(ConflictError, match=r"test set .*test\.npz has changed"):
        lab.serve(sites_experiment(settings | {"rounds": 4}))
    assert folder.info().state == "finished"


@pytest.mark.parametrize("on_another_machine", [False, True])
def test_one_file_cannot_join_twice(lab, data, monkeypatch, on_another_machine):
    server = lab.serve(sites_experiment())
    server.worker(data=data["west"])
    eventually(lambda: any(state_dir().glob("ledger/*.safetensors")))
    waits_for(server, "1 of 3 are here")
    eventually(lambda: "loading" not in read_status(server.folder.path).waiting_for)
    if on_another_machine:
        monkeypatch.setenv("XDG_STATE_HOME", str(lab.root / "elsewhere"))
    with pytest.raises(ConflictError, match="holds the same records"):
        server.worker(data=shutil.copy(data["west"], lab.root / "copy.npz")).result()


def test_an_unnamed_dataset_is_the_same_site_when_it_restarts(lab, data):
    for rounds in (1, 2):
        server = lab.serve(sites_experiment({"rounds": rounds}))
        for arrays in map(np.load, data.values()):
            server.worker(data=TensorDataset(*(torch.tensor(arrays[key]) for key in "xy")))
        folder = server.finished()
    first, second = folder.metrics
    assert first.participants == second.participants and second.clients == 3


def test_a_site_that_lost_its_state_trains_but_is_not_scored(lab, data, monkeypatch):
    def run(rounds):
        server = lab.serve(sites_experiment({"rounds": rounds, "partition.clients": 1}))
        server.worker(invite=server.secrets.issue("west"), data=data["west"])
        return list(server.finished().metrics)[-1]

    assert run(1).sites["west"].records == 40
    first_state = state_dir().parent
    monkeypatch.setenv("XDG_STATE_HOME", str(lab.root / "new"))
    last = run(2)
    assert (last.participants, last.accuracy, last.unscored) == (["west"], None, ["west"])
    monkeypatch.setenv("XDG_STATE_HOME", str(first_state))
    assert run(3).accuracy is None  # by now the model has seen those records too


@pytest.mark.parametrize("quorum", [2, 3])
def test_a_site_whose_means_failed_is_asked_again(lab, data, monkeypatch, quorum):
    failures, answers, release_means = [MemoryError()], [], Site.release_means

    def fails_once(site):
        if failures:
            raise failures.pop()
        answers.append(site)
        return release_means(site)

    monkeypatch.setattr(Site, "release_means", fails_once)
    server = lab.serve(sites_experiment({"sites.quorum": quorum, "means.kind": "groups"}))
    join_all(server, data, policy=UNMASKED)
    server.finished()
    assert len(answers) == len(set(answers)) == 3


def test_a_site_with_opposite_labels_is_named(lab, capsys):
    data = {name: write_site(lab.root / f"{name}.npz", [0, 1], n) for n, name in enumerate("abc")}
    arrays = dict(np.load(data["c"]))
    np.savez(data["c"], x=arrays["x"], y=1 - arrays["y"])
    assert "worse than guessing at c:" in last_line(finish(lab, data), capsys)


@pytest.mark.parametrize(("lr", "is_guessing"), [(1e-9, True), (0.1, False)])
def test_a_model_that_only_guesses_is_called_so(lab, capsys, lr, is_guessing):
    folder = lab.train(small({"train.lr": lr, "partition.kind": "iid", "train.epochs": 9}))
    assert ("no better than guessing" in last_line(folder, capsys)) == is_guessing


def test_a_report_that_a_crash_cut_short_is_written_on_resuming(lab):
    for rounds in (1, 2):
        server = lab.serve(small({"rounds": rounds}))  # which ends before any report
        server.worker()
        server.finished()
        folder = lab.serve(small({"rounds": rounds}), on_end=try_report).finished()
        assert f"Round {rounds} of {rounds}" in (folder.path / "report.html").read_text()


def test_names_may_be_in_any_script(lab, data):
    names = ["दिल्ली अस्पताल", "Ho\u0302pital Nord", "St. Mary's"]
    server = lab.serve(sites_experiment({"rounds": 1}))
    for name, path in zip(names, data.values(), strict=True):
        server.worker(name=name, data=path)
    assert set(server.finished().info().sites) == {names[0], "H\u00f4pital Nord", names[2]}
    assert server.secrets.issue(names[0]).exists()


@pytest.mark.parametrize("name", ["../up", "a/b", "a\nb", "\u202eevil", "-x", "x" * 65])
def test_a_name_cannot_be_a_path_or_hide_text(lab, name):
    with pytest.raises(InputError, match="cannot be a name"):
        lab.serve(sites_experiment()).secrets.issue(name)
