import math

import numpy as np
import pytest
import torch

from fedmix_client.means.privacy import gaussian_sigma, private_means, private_names
from fedmix_common.data.records import Records, Subset
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError

SCHEMA = DataSchema(
    kind="array", input_shape=(7,), classes=("a", "b"), mean=(1,), std=(2,), bounds=(-5, 5)
)


def means_of(x, size, schema=SCHEMA):
    subset = Subset(Records(x, torch.zeros(len(x), dtype=torch.long)), torch.arange(len(x)))
    groups = list(subset.rows.split(size))
    return private_means(subset, groups, schema, 1.0, 1e-5, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("epsilon", "sigma"), [(0.5, 7.03183), (1, 3.73063), (4, 1.08116), (10, 0.49989)]
)
def test_sigma_matches_the_analytic_mechanism(epsilon, sigma):
    assert gaussian_sigma(epsilon, 1e-5) == pytest.approx(sigma, abs=1e-5)


def test_inputs_and_labels_both_get_the_calibrated_noise():
    means = means_of(torch.full((20_000, 7), 3.0), 10)
    sigma = 3.73063 * math.sqrt(7 + 2) / 10
    assert float(means.x.std()) == pytest.approx(sigma * 10 / 2, rel=0.03)
    assert float(means.y[:, 1].std()) == pytest.approx(sigma, rel=0.05)
    assert float(means.x.mean()) == pytest.approx((3 - 1) / 2, abs=0.15)


def test_one_record_moves_a_mean_by_no_more_than_the_bounds_allow():
    low, high = torch.zeros(10, 7), torch.zeros(10, 7)
    low[0], high[0] = -1e9, 1e9
    moved = means_of(high, 10).x - means_of(low, 10).x
    np.testing.assert_allclose(moved, np.full((1, 7), 10 / 10 / 2), rtol=1e-4)


def test_a_budget_needs_declared_bounds():
    with pytest.raises(InputError, match=r"data\.bounds"):
        means_of(torch.zeros(10, 7), 10, SCHEMA.model_copy(update={"bounds": None}))


def test_a_name_at_the_floor_is_told_with_probability_half_delta():
    counts = {str(n): 10 for n in range(20_000)} | {"common": 200, "rare": 9}
    names = private_names(counts, 10, 1.0, 0.02, np.random.default_rng(0))
    assert "common" in names and "rare" not in names
    assert len(names) == pytest.approx(200, rel=0.2)
