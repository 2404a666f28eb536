"""Masks change no bit of a sum, and words lose nothing silently."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmix_common.errors import DivergedError
from fedmix_common.masking.addend import Addend
from fedmix_common.masking.scores import score_addend, score_of
from fedmix_common.tasks import pooled
from fedmix_common.tasks.classification import Classification
from fedmix_common.tasks.regression import Regression
from fedmix_common.tensors.codec import layout_of, pack, unpack
from fedmix_common.updates.masking import Masking
from support.sums import masked_sum, roster_of, site, task

MODEL = {"weight": torch.zeros(5), "variance": torch.ones(2), "steps": torch.tensor(2**60)}
MASKING = Masking(layout_of(MODEL), {"weight"})


def update(weight, records=1, variance=0.0, steps=0, loss=1.0):
    change = {"weight": torch.full((5,), weight), "variance": torch.full((2,), variance)}
    return MASKING.at_worker(pack(change | {"steps": torch.tensor(steps)}), loss, records)


def averaged(*updates):
    mean, words = masked_sum({str(n): own for n, own in enumerate(updates)})
    return unpack(MASKING.at_coordinator(pack(MODEL), mean)), MASKING.loss_of(mean), words


@settings(max_examples=25)
@given(st.integers(1, 6), st.sampled_from([0, 1, 7, 40_000]), st.integers(0, 99))
def test_masked_and_plain_integer_sums_agree_bit_for_bit(sites, size, seed):
    rng = np.random.default_rng(seed)
    values = torch.from_numpy(rng.integers(-(2**56), 2**56, (sites, size)))
    total, _ = masked_sum({str(n): Addend({"x": own}, 1) for n, own in enumerate(values)})
    assert torch.equal(total["x"], values.sum(0))


@settings(max_examples=15)
@given(st.lists(st.integers(1, 10**8), min_size=1, max_size=5), st.integers(0, 99))
def test_a_masked_mean_is_the_plain_sum_of_the_rounded_shares(records, seed):
    changes = torch.randn(len(records), 70_000, generator=torch.Generator().manual_seed(seed))
    masking = Masking(layout_of({"w": changes[0]}), {"w"})
    parts = zip(changes, records, strict=True)
    mean, _ = masked_sum(
        {str(n): masking.at_worker(pack({"w": w}), 0, own) for n, (w, own) in enumerate(parts)}
    )
    shares = [own / sum(records) for own in records]
    plain = sum(
        (w * (share * 2**26)).round().long() for w, share in zip(changes, shares, strict=True)
    )
    assert torch.equal(mean["w"], plain.float() / 2**26)
    exact = torch.tensor(shares, dtype=torch.float64) @ changes.double()
    assert (mean["w"] - exact).abs().max() < 1e-6


@given(st.lists(st.floats(-1e35, 1e35), min_size=3, max_size=3))
@settings(max_examples=25)
def test_float64_values_of_any_size_are_summed_exactly(values):
    each = torch.tensor([[own, -own] for own in values], dtype=torch.float64)
    total, _ = masked_sum({str(n): Addend({"x": own}, 1) for n, own in enumerate(each)})
    exact = math.fsum(values)
    assert total["x"].tolist() == pytest.approx([exact, -exact], rel=1e-15, abs=1e-35)


def test_buffers_counters_and_the_loss_are_weighted_by_records():
    model, loss, words = averaged(update(31.0, 3, 1e6, 10, 2.0), update(-1.0, 1, 0.0, 50, 1e20))
    assert model["weight"].tolist() == [23] * 5 and model["variance"].tolist() == [750_001] * 2
    assert model["steps"].item() == 2**60 + 20 and loss == pytest.approx(2.5e19)
    assert words is MASKING.words


@pytest.mark.parametrize("change", [31.0, -31.0, 31.5, -1e9])
def test_a_large_change_is_neither_clipped_nor_wrapped(change):
    model, _, words = averaged(*[update(change)] * 4)
    assert model["weight"].tolist() == [change] * 5
    assert (words is MASKING.words) == (abs(change) <= 31)


@pytest.mark.parametrize("field", ["weight", "variance", "loss"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -1e38])
def test_a_site_offers_nothing_that_cannot_be_summed(field, value):
    with pytest.raises(DivergedError, match=f"{field}' holds NaN, infinity or a value past"):
        site("a").offer(task(), {}, update(**{"weight": 0.0, field: value}))


def test_an_upload_of_zeros_looks_random_and_differs_each_time():
    sites, zeros = {name: site(name) for name in "abc"}, Addend({"x": torch.zeros(2**15)}, 1)
    uploads = [sites["a"].upload(roster_of(sites, dict.fromkeys(sites, zeros))) for _ in range(2)]
    first, second = (own["update"].buffer for own in uploads)
    for content in (first, first - second):
        counts = np.bincount(content, minlength=256)
        assert abs(counts / counts.mean() - 1).max() < 0.25  # eight standard deviations


@pytest.mark.parametrize("kind", [Classification(2), Classification(30), Regression()])
def test_scores_sum_under_masks_as_they_do_without(kind):
    torch.manual_seed(0)
    labels = torch.randint(kind.outputs, (3, 40)) if kind.counted else torch.randn(3, 40)
    scores = [kind.score(torch.randn(40, kind.outputs), y) for y in labels]
    total, _ = masked_sum({str(n): score_addend(own) for n, own in enumerate(scores)})
    torch.testing.assert_close(score_of(kind, total).sums, pooled(scores).sums, rtol=1e-14, atol=0)
