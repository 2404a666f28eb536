import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedmix_common.data.records import Means
from fedmix_common.errors import DivergedError
from fedmix_common.experiment import load_experiment
from fedmix_common.experiment.rounds import Aggregate
from fedmix_common.methods.catalogue import make_method
from fedmix_common.methods.context import ServerContext
from fedmix_common.tensors.codec import pack, unpack
from fedmix_common.updates.change import Start
from fedmix_common.updates.clip import Clip
from fedmix_common.updates.compression import Compression
from fedmix_common.updates.exact_sum import ExactSum
from fedmix_common.updates.pipeline import Aggregation, Pipeline, Upload
from fedmix_common.updates.rules import TrimmedMean, most_weight
from fedmix_common.updates.state import GlobalState, advance
from fedmix_server.means.pooling import label_prior, make_pool


def model(*values):
    return pack({"w": torch.tensor(values)})


def combined(rule, base, updates):
    for state, records in updates:
        rule.add(Start(base).runs_to(state), records)
    return rule


def random_state(seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        "w": torch.randn(50, generator=generator) * 10 ** (seed % 7 - 4),
        "half": torch.randn(3, generator=generator).bfloat16(),
        "steps": torch.randint(1000, (), generator=generator),
    }


def test_the_mean_is_weighted_by_records():
    base = model(1.0, 2.0, 3.0)
    updates = [({"w": torch.tensor([2.0, 2, 0])}, 1), ({"w": torch.tensor([6.0, 2, 4])}, 3)]
    assert unpack(combined(ExactSum(base, 2), base, updates).result())["w"].tolist() == [5, 2, 3]


@given(
    st.lists(st.tuples(st.integers(1, 10**6), st.integers(1, 5000)), min_size=2, max_size=8),
    st.data(),
)
def test_neither_order_nor_presumming_changes_a_bit(drawn, data):
    base, updates = pack(random_state(0)), [(random_state(seed), n) for seed, n in drawn]
    shuffled = data.draw(st.permutations(updates))
    cut = data.draw(st.integers(1, len(updates)))
    partial = combined(ExactSum(base, 8), base, shuffled[:cut])
    other = combined(ExactSum(base, 8), base, shuffled[cut:])
    other.merge(partial.packed(), sum(n for _, n in shuffled[:cut]), cut)
    result = combined(ExactSum(base, 8), base, updates).result()
    assert result.buffer.tobytes() == other.result().buffer.tobytes()
    exact = sum(state["w"].double() * n for state, n in updates) / sum(n for _, n in updates)
    scale = max(1.0, *(float(state["w"].abs().max()) for state, _ in updates))
    assert (unpack(result)["w"] - exact).abs().max() < 2e-7 * scale
    medians = [
        combined(TrimmedMean(base, 0.2), base, each).result() for each in (updates, shuffled)
    ]
    assert medians[0].buffer.tobytes() == medians[1].buffer.tobytes()


@pytest.mark.parametrize(
    "make", [lambda base: ExactSum(base, 3), lambda base: TrimmedMean(base, 0.5)]
)
def test_unchanged_tensors_of_any_kind_stay_exact(make):
    state = {
        "big": torch.tensor(2**60 + 1),
        "flag": torch.tensor([True, False]),
        "half": torch.tensor([0.1]).bfloat16(),
        "mask": torch.tensor([0.0, -torch.inf]),
        "tiny": torch.tensor([1e-30]),
        "none": torch.empty(0, 2),
    }
    base = pack(state)
    result = combined(make(base), base, [(state, 7), (state, 11), (state, 13)]).result()
    assert result.buffer.tobytes() == base.buffer.tobytes()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_a_bad_update_changes_nothing(value):
    base = pack({"a": torch.zeros(2), "b": torch.zeros(2)})
    total = combined(ExactSum(base, 2), base, [({"a": torch.ones(2), "b": torch.ones(2)}, 1)])
    with pytest.raises(DivergedError, match=r"'b' holds NaN|too far"):
        combined(total, base, [({"a": torch.ones(2), "b": torch.tensor([1, value])}, 1)])
    assert [each.tolist() for each in unpack(total.result()).values()] == [[1, 1], [1, 1]]


@pytest.mark.parametrize(("trim", "expected"), [(0.5, 3), (0.1, 4), (0.2, 4)])
def test_robust_rules_ignore_an_outlier_and_its_claimed_records(trim, expected):
    base = model(0.0)
    updates = [({"w": torch.tensor([v])}, 1) for v in (1.0, 2.0, 3.0, 7.0)]
    updates.append(({"w": torch.tensor([1e9])}, 10**6))
    assert unpack(combined(TrimmedMean(base, trim), base, updates).result())["w"] == expected


@pytest.mark.parametrize(("most", "expected"), [(1, [0.6, 0.8]), (10, [3, 4])])
def test_clipping_scales_only_long_updates(most, expected):
    base = model(1.0, 1.0)
    change = Clip(most, {"w"}).at_coordinator(Start(base).change_to(unpack(model(4.0, 5.0))))
    assert unpack(change)["w"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("weight", "variance", "expected"),
    [
        ([0.3, 0.4], [60.0, 80.0], [0.6, 0.8, 0.3, 0.4]),
        ([30.0, 40.0], [0.06, 0.08], [0.06, 0.08, 0.6, 0.8]),
    ],
)
def test_clipping_bounds_parameters_and_buffers_apart(weight, variance, expected):
    update = {"var": torch.tensor(variance), "w": torch.tensor(weight), "count": torch.tensor(9)}
    base = pack({name: torch.zeros_like(own) for name, own in update.items()})
    change = unpack(Clip(1.0, {"w"}).at_coordinator(Start(base).change_to(update)))
    assert change["var"].tolist() + change["w"].tolist() == pytest.approx(expected)
    assert change["count"] == 9


@pytest.mark.parametrize(
    ("settings", "together"),
    [
        ({}, True),
        ({}, False),
        ({"aggregate.rule": "median"}, False),
        ({"aggregate.clip": 100.0}, False),
        ({"aggregate.compress": "bf16"}, False),
        ({"aggregate.compress": "int8"}, False),
        ({"aggregate.scaffold": True}, False),
    ],
    ids=str,
)
def test_every_kind_of_tensor_comes_through_the_pipeline(settings, together):
    def state(at):
        return {
            "half": torch.tensor([0.5 + at, 60000]).half(),
            "brain": torch.tensor([1.0 - at]).bfloat16(),
            "double": torch.tensor([1e-300, at], dtype=torch.float64),
            "flags": torch.tensor([True, False, at > 1, at < 2]),
            "byte": torch.tensor([200 - 60 * at], dtype=torch.uint8),
            "big": torch.tensor(2**60 + at),
            "mask": torch.tensor([at, -torch.inf, torch.inf]),
            "narrow mask": torch.tensor([at, -torch.inf]).half(),
        }

    experiment, base = load_experiment("demo", settings), pack(state(0))
    parameters = {name: state(0)[name] for name in ("half", "brain", "mask")}
    pipeline = Pipeline(experiment, make_method(experiment), base.layout, parameters)
    aggregation = Aggregation(pipeline, base)
    for clients in ["123"] if together else "123":
        upload = Upload(pipeline, base, len(clients), torch.device("cpu"))
        for client in clients:
            upload.add(state(int(client)), 5)
        assert upload.packed().layout == pipeline.upload_layout(len(clients))
        aggregation.add(upload.packed(), clients, 5 * len(clients), 5 * len(clients), {})
    server = ServerContext(1, 0.1, dict.fromkeys("123", 5), parameters, {})
    torch.testing.assert_close(unpack(aggregation.result(server)), state(2), rtol=0, atol=0)
    assert all(own.isfinite().all() for own in server.state.values())


def test_momentum_moves_parameters_and_only_averages_buffers():
    def both(value):
        return pack({"weight": torch.tensor(value), "running_var": torch.tensor(value)})

    options, state = Aggregate(momentum=0.5), GlobalState(0, both(1.0))
    for value in (0.25, 0.125):
        state = advance(state, both(value), ["weight"], options)
    assert {k: float(v) for k, v in unpack(state.weights).items()} == {
        "weight": 0.125 - 0.5 * 0.75,
        "running_var": 0.125,
    }


@pytest.mark.parametrize(
    ("optimiser", "squares"),
    [("adam", [0.01, 0.0099 + 0.000025]), ("yogi", [0.01, 0.01 - 0.000025])],
)
def test_adam_and_yogi_move_parameters_and_only_average_buffers(optimiser, squares):
    """The changes are 1 and then 0.05. The squares start at 1e-6, which the tolerance absorbs."""
    options = Aggregate(optimiser=optimiser, lr=0.1, momentum=0.9)
    state = GlobalState(0, pack({"weight": torch.zeros(()), "running_var": torch.zeros(())}))
    wanted = 0.0
    for change, first_moment, square in zip((1, 0.05), (0.1, 0.095), squares, strict=True):
        moved = {name: own + change for name, own in unpack(state.weights).items()}
        state = advance(state, pack(moved), ["weight"], options)
        wanted += 0.1 * first_moment / (square**0.5 + 1e-3)
    found = {name: float(own) for name, own in unpack(state.weights).items()}
    assert found == pytest.approx({"weight": wanted, "running_var": 1.05}, rel=1e-4)


def test_nesterov_settles_at_once_where_every_round_reaches_the_same_model():
    options, seen = Aggregate(optimiser="nesterov", momentum=0.8, moving_average=0.9), []
    state = GlobalState(0, model(0.0))
    for _ in range(3):
        state = advance(state, model(1.0), ["w"], options)
        seen += [float(unpack(each)["w"]) for each in (state.weights, state.delivered)]
    assert seen == pytest.approx([1.8, 1, 1, 1, 1, 1])


def test_one_site_cannot_set_the_label_prior_under_a_robust_rule():
    parts = {name: Means(torch.zeros(1, 1), torch.tensor([[0.5, 0.5]])) for name in "abc"}
    parts["liar"] = Means(torch.zeros(1, 1), torch.tensor([[1e4, -1e4]]))
    experiment = load_experiment("demo", {"aggregate.rule": "median"})
    records = {"a": 9, "b": 9, "c": 9, "liar": 10**8}
    prior = label_prior(parts, records, most_weight(experiment, records))
    assert prior.tolist() == pytest.approx([0.625, 0.375])


@pytest.mark.parametrize("optimiser", ["sgd", "nesterov", "adam", "yogi"])
def test_optimisers_and_the_average_leave_constants_exact(optimiser):
    constants = {
        "mask": torch.tensor([0.0, -torch.inf]),
        "frozen": torch.linspace(-3, 3, 100),
        "narrow": torch.linspace(-3, 3, 100).bfloat16(),
    }
    options = Aggregate(optimiser=optimiser, momentum=0.8, moving_average=0.95)
    state = GlobalState(0, pack(constants))
    for _ in range(30):
        state = advance(state, pack(unpack(state.weights)), constants, options)
    for flat in (state.weights, state.delivered):
        torch.testing.assert_close(unpack(flat), constants, rtol=0, atol=0)


def test_the_label_prior_weighs_each_client_by_its_records():
    parts = {
        "large": Means(torch.zeros(2, 1), torch.tensor([[1.0, 0.0], [0.8, 0.2]])),
        "small": Means(torch.zeros(1, 1), torch.tensor([[0.0, 1.0]])),
    }
    assert label_prior(parts, {"large": 90, "small": 10}, 90).tolist() == pytest.approx(
        [0.81, 0.19]
    )


def test_the_moving_average_forgets_the_initial_weights():
    state, seen = GlobalState(0, model(100.0)), []
    for value in (2.0, 4.0, 8.0):
        state = advance(state, model(value), ["w"], Aggregate(moving_average=0.2))
        seen.append(float(unpack(state.delivered)["w"]))
    assert seen == pytest.approx([2, 26 / 7, 0.2 * 26 / 7 + 0.8 * 8])


@pytest.mark.parametrize(
    ("kind", "share", "error"), [("bf16", 0.51, 2**-8), ("int8", 0.27, 1 / 250)]
)
def test_compressed_updates_are_small_and_close(kind, share, error):
    step, variance = torch.linspace(-1, 1, 10_000), torch.tensor([0.3])
    base = pack({"w": torch.full((10_000,), 100.0), "steps": torch.tensor(5), "var": variance})
    update = pack({"w": 100 + step, "steps": torch.tensor(1006), "var": variance / 3000})
    stage = Compression(kind, base.layout, {"w"})
    small = stage.at_worker(Start(base).change_to(unpack(update)))
    assert small.layout == stage.layout_after(base.layout)
    assert len(small.buffer) < share * len(base.buffer)
    change = unpack(stage.at_coordinator(small))
    assert change["steps"] == 1001 and change["var"] == variance / 3000 - variance
    assert (change["w"] - step).abs().max() < error


def test_the_pool_is_shuffled_the_same_way_whatever_the_order():
    parts = [Means(torch.full((2, 1), float(n)), torch.full((2, 3), float(n))) for n in range(6)]
    pool = make_pool(parts, seed=0, fold=1)
    assert torch.equal(pool.x, make_pool(parts[::-1], seed=0, fold=1).x)
    assert torch.equal(pool.x, pool.y[:, :1])
    assert pool.x.flatten().tolist() != sorted(pool.x.flatten().tolist())


def test_folding_averages_disjoint_groups_of_at_least_m():
    pool = make_pool([Means(torch.eye(7), torch.eye(7))], seed=0, fold=3)
    assert sorted((pool.x > 0).sum(1).tolist()) == [3, 4]
    assert (pool.x > 0).sum(0).tolist() == [1] * 7
    assert pool.y.sum(1).tolist() == pytest.approx([1, 1])
