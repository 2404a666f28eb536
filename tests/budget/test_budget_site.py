"""What one site tells under a budget, and what its ledger remembers."""

import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from fedmix.inspection import inspect_site
from fedmix_client.budget.site import BudgetSite
from fedmix_client.budget.spending import Spending, SpentError, normal
from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.site import Site
from fedmix_common.data.agreement import agree_on_layout
from fedmix_common.data.histograms import MAGNITUDES, HistogramRequest
from fedmix_common.errors import InputError, RefusedError, StorageError
from fedmix_common.masking.noisy import noisy_total
from fedmix_common.storage import state_dir
from support import one_site
from support.one_site import DECLARED, rows, write
from support.own_data import sites_experiment, write_columns

pytestmark = pytest.mark.usefixtures("known_secret")
PRIVATE = {"privacy.epsilon": 4, "rounds": 4}


@pytest.fixture
def table(tmp_path):
    return write(tmp_path / "site.csv", rows(900))


def start(data, settings=None, **policy):
    return BudgetSite(data, SitePolicy(**policy), sites_experiment(PRIVATE | (settings or {})))


def layout_of(site):
    return agree_on_layout({"site": site.describe()}, sites_experiment(PRIVATE))


def histograms(site, edges=MAGNITUDES):
    layout = layout_of(site)
    request = HistogramRequest(layout=layout, edges=(tuple(edges),) * len(layout.numeric_inputs))
    return noisy_total(site.statistics(request.model_dump_json()).tensors)


def one_round(site):
    return site.spending.charge_round("training", 1.0, 1, rounds=4, left=1, share=1.0)


def test_the_noise_is_standard_normal():
    draws = normal(b"key", (200_000,))
    assert (draws.mean(), draws.std(), (draws**4).mean()) == pytest.approx((0, 1, 3), abs=0.04)


def test_one_record_moves_no_release_by_more_than_is_paid_for(tmp_path, monkeypatch):
    released, release = [], Spending.release

    def watched(self, what, request, exact):
        released.append((what, np.array(exact)))
        return release(self, what, request, exact)

    monkeypatch.setattr(Spending, "release", watched)
    lines, parts = [f"{n % 7},{line}" for n, line in enumerate(rows(900))], []
    for extra in ([], ["-1e20,1e20,Oslo,ill"]):
        shutil.rmtree(state_dir() / "ledger", ignore_errors=True)
        path = write(tmp_path / "site.csv", extra + lines, "rooms,age,city,label")
        site = start(path, {"method.name": "fedmix", "data.holdout": 0.01})
        histograms(site)
        site.prepare(layout_of(site))
        site.centres_addend(1000)
        parts.append((set((site.test.rows - len(extra)).tolist()), len(site.train)))
    assert parts[1] == (parts[0][0], parts[0][1] + 1)  # no other record has changed its part
    pairs = zip(released[:4], released[4:], strict=True)
    moves = {what: np.linalg.norm(after - before) for (what, before), (_, after) in pairs}
    assert moves == pytest.approx(
        dict.fromkeys(["record count", "names", "histograms", "class centres"], 1.0)
    )


def test_histograms_have_the_noise_that_is_charged(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((400, 100), "float32"), y=[0, 1] * 200)
    site = start(tmp_path / "a.npz")
    counts, noise = histograms(site)
    assert noise == pytest.approx(10 * site.spending.noise_of("histograms"), rel=1e-3)
    assert counts[:, :32].std() == pytest.approx(noise, rel=0.05)


def test_what_only_one_record_holds_is_not_told(tmp_path):
    count = 600
    columns = {
        "city": ["oslo", "Atlantis", *["Oslo"] * (count - 2)],
        "seen": ["yes", *[""] * (count - 1)],
        "dose": ["5", *[""] * (count - 1)],
        "label": ["rare", *["ill", "well", "well"] * 200][:count],
    }
    site = start(write_columns(tmp_path / "a.csv", **columns), {"data.holdout": 0.01}, min_group=1)
    told = site.describe()
    assert [(c.kind, c.categories) for c in told.columns] == [
        *(("category", ("Oslo",)), ("empty", ()), ("empty", ()))
    ]
    assert told.classes == ("ill", "well")


def test_the_count_has_noise_and_no_record_is_repeated(tmp_path):
    errors = []
    for seed in range(30):
        x = np.random.default_rng(seed).normal(size=(400, 2))
        np.savez(path := tmp_path / f"{seed}.npz", x=x, y=[0, 1] * 200)
        site = start(path, {"data.classes": [0, 1]})
        site.prepare(layout_of(site))
        errors.append(site.records - len(site.train))
    assert np.std(errors) == pytest.approx(site.spending.noise_of("record count"), rel=0.35)
    site.prepare(layout_of(site).model_copy(update={"classes": ("0", "other")}))
    assert len(set(site.train.rows.tolist())) == len(site.train) < 200


def test_text_is_known_by_its_vote(tmp_path):
    texts = [
        f"my card has not arrived {'yet ' * (n % 25)}today{'!' * (n // 25)}" for n in range(600)
    ]
    site = start(write_columns(tmp_path / "a.csv", query=texts, label=["a", "b"] * 300))
    assert [(c.kind, c.categories) for c in site.describe().columns] == [("text", ())]


def test_one_odd_image_does_not_change_the_shape(tmp_path):
    for n in range(200):
        (folder := tmp_path / "images" / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        image = Image.new("L", (12, 12), n) if n else Image.new("RGB", (200, 150))
        image.save(folder / f"{n}.png")
    told = start(tmp_path / "images").describe()
    assert (told.shape, told.photos) == ((1, 12, 12), False)


def test_a_coordinator_cannot_ask_for_a_value_by_a_refusal(table):
    site = start(table, {"data.label": "city", "data.missing": ["Bern"]})
    assert site.describe().classes == ("Oslo",)


def test_a_restart_repeats_its_releases_for_nothing_and_another_request_pays(table):
    first = start(table)
    counts, spent = histograms(first)[0], first.spending.spent()
    again = start(shutil.move(table, table.with_name("moved.csv")))
    assert again.describe() == first.describe()
    assert (histograms(again)[0] == counts).all()
    assert again.spending.spent() == spent
    assert (histograms(again, 1.001 * MAGNITUDES)[0] != counts).mean() > 0.9
    assert again.spending.spent() > spent


def test_the_stricter_budget_wins_and_only_the_owner_loosens_it(table):
    assert start(table, epsilon=8).spending.budget.epsilon == 4
    assert start(table, epsilon=2, delta=5e-6).spending.budget.epsilon == 2
    loose = {"privacy.epsilon": 100, "privacy.delta": 0.01}
    assert str(start(table, loose).spending.budget) == "epsilon 2, delta 5e-06"
    with pytest.raises(RefusedError, match="would undo that guarantee"):
        Site(table, SitePolicy(), sites_experiment())
    Site(table, SitePolicy(allow_new_release=True), sites_experiment())
    site = start(table, loose)
    assert str(site.spending.budget) == "epsilon 10, delta 1e-05"
    assert "does not cover what left in runs without" in site.report()


def test_two_processes_share_one_budget(table):
    sites, rounds = [start(table), start(table)], 0
    with pytest.raises(SpentError):
        while True:
            one_round(sites[rounds % 2])
            rounds += 1
    assert 5 <= rounds <= 6
    assert 3.9 < sites[0].spending.spent() == sites[1].spending.spent() <= 4


def test_another_holdout_does_not_get_a_second_budget(table):
    site = start(table)
    for left in (3, 2, 1):
        site.spending.charge_round("held-out", 1.0, 1, rounds=3, left=left, share=1.0)
    one_round(site)
    with pytest.raises(SpentError):
        one_round(start(table, {"data.holdout": 0.05}))


def test_data_that_is_put_together_owes_what_its_parts_do(tmp_path):
    parts = [start(write(tmp_path / f"{n}.csv", rows(450, 450 * n))) for n in range(2)]
    one_round(parts[1])
    before = [part.spending.spent() for part in parts]
    whole = start(write(tmp_path / "whole.csv", rows(900)))
    one_round(whole)
    assert all(part.spending.spent() > max(before) for part in parts)


def test_another_layout_does_not_give_a_dataset_a_second_account():
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(256, (60, 8, 8, 3), generator=generator, dtype=torch.uint8)
    data, classes = TensorDataset(x, torch.arange(60) % 2), {"data.classes": [0, 1]}
    one_round(start(data, classes))
    assert start(data, classes | {"data.layout": "volumes"}).spent_before() > 1


@pytest.mark.parametrize("call", ["open", "fsync", "replace"])
def test_no_crash_in_a_charge_lowers_what_was_spent(table, monkeypatch, call):
    site = start(table)
    one_round(site)
    before, real = site.spending.spent(), getattr(os, call)

    def crash(target, *rest, **options):
        if call == "open" and ".partial" not in str(target):
            return real(target, *rest, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, call, crash)
        one_round(site)
    assert start(table).spending.spent() == before


@pytest.mark.parametrize("suffix", ["json", "npy"])
def test_a_damaged_account_is_not_taken_for_an_empty_one(table, suffix):
    start(table)
    next(state_dir().glob(f"ledger/budgets/*.{suffix}")).write_bytes(b"")
    with pytest.raises(StorageError, match="forget what it has spent"):
        start(table)


def test_means_that_left_under_their_own_budget_count(table):
    one_site.join(table, DECLARED | {"means.epsilon": 4})
    with pytest.raises(SpentError, match="higher total"):
        start(table)
    site = start(table, {"privacy.epsilon": 8}, epsilon=8)
    assert 4 < site.spent_before() < 4.3


def test_inspect_shows_the_plan_that_joining_follows_and_spends_nothing(table, tmp_path):
    experiment = sites_experiment({"rounds": 4})
    shown = "\n".join(inspect_site(table, SitePolicy(epsilon=4), experiment, tmp_path))
    assert not (state_dir() / "ledger").exists()
    assert not (state_dir() / "audit.jsonl").exists()
    site = start(table)
    for factor in (1, 2, 3):
        histograms(site, factor * MAGNITUDES)
    assert f"Training records: {site.records}\n" in shown
    assert "Spent so far: epsilon 0.00" in shown
    assert "histograms: noise 5.41, 3 times" in shown
    assert f"updates: noise {one_round(site):.3g}, in 4 steps over 4 rounds" in shown


def test_windows_of_text_are_refused(tmp_path):
    (path := tmp_path / "leaf.json").write_text(
        '{"users": ["a"], "user_data": {"a": {"x": ["%s"], "y": ["b"]}}}' % ("a" * 80)
    )
    with pytest.raises(InputError, match="windows of text"):
        start(path)
