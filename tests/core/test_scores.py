import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from sklearn import metrics as reference

from fedmix_common.errors import DivergedError
from fedmix_common.tasks import Classification, Regression, pooled
from fedmix_common.tensors.codec import pack, unpack
from fedmix_common.tensors.flat import MalformedError, size_of

# The log-odds' centre and spread, and the step that they are rounded to.
SHAPES = {
    "ordinary": (0, 2, 0),
    "low": (-3.6, 1, 0),
    "saturated": (0, 30, 0),
    "narrow": (-3.6, 0.05, 0),
    "tied": (-1, 1, 0.5),
    "constant": (-3, 0, 0),
}


def sample(seed, records=1000, rate=0.03, classes=2, shape="low"):
    random, (centre, spread, step) = np.random.default_rng(seed), SHAPES[shape]
    y = (random.random(records) < rate) * random.integers(1, classes, records)
    logits = (random.normal(size=(records, classes)) + 1.2 * np.eye(classes)[y]) * spread
    logits[:, 1:] += centre
    logits = (logits / step).round() * step if step else logits
    return torch.tensor(logits).float(), torch.tensor(y)


def federated(task, outputs, y):
    """Of uneven clients, one with no records, whose sums have travelled."""
    cuts = [0, 7, len(y) // 3]
    parts = zip(outputs.tensor_split(cuts), y.tensor_split(cuts), strict=True)
    sent = [pack(task.score(*part).sums) for part in parts]
    assert {own.layout for own in sent} == {task.sums_layout}
    return pooled(task.score_from(unpack(own)) for own in sent)


def log_odds(outputs, index):
    logits = outputs.double().numpy()
    return (logits[:, index] - logsumexp(np.delete(logits, index, 1), axis=1)).round(9)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize(("records", "rate"), [(300, 0.4), (1000, 0.03), (10_000, 0.03)])
def test_pooled_figures_match_scikit_learn(shape, classes, records, rate):
    for seed in range(3):
        outputs, y = sample(seed, records, rate, classes, shape)
        score, predicted = federated(Classification(classes), outputs, y), outputs.argmax(1)
        ranked = [(y == k, log_odds(outputs, k)) for k in ([1] if classes == 2 else y.unique())]
        expected = {
            "accuracy": reference.accuracy_score(y, predicted),
            "balanced_accuracy": reference.recall_score(
                y, predicted, labels=y.unique(), average="macro"
            ),
            "auc": np.mean([reference.roc_auc_score(*pair) for pair in ranked]),
            "average_precision": np.mean([reference.average_precision_score(*p) for p in ranked]),
        }
        assert {name: score.figures()[name] for name in expected} == pytest.approx(
            expected, abs=0.002
        )
        assert (
            score.confusion
            == reference.confusion_matrix(y, predicted, labels=range(classes)).tolist()
        )


@pytest.mark.parametrize("rare", [0, 1])
@pytest.mark.parametrize("seed", range(5))
def test_a_rare_class_is_positive_and_its_threshold_catches_most_of_it(seed, rare):
    outputs, y = sample(seed, shape=("low", "saturated", "narrow")[seed % 3])
    risk, is_own = outputs.double().softmax(1)[:, 1].numpy(), y.numpy() == 1
    stored = (outputs, y) if rare else (outputs.flip(1), 1 - y)
    whole = federated(Classification(2, ("a", "b")), *stored)
    threshold = whole.best_threshold()
    score, called = whole.at(threshold), risk >= threshold
    assert (score.positive, score.headline) == ("ab"[rare], "auc")
    assert threshold <= risk.mean() and score.sensitivity > 0.5
    assert score.sensitivity == reference.recall_score(is_own, called)
    assert score.specificity == reference.recall_score(~is_own, ~called)
    assert score.precision == reference.precision_score(is_own, called)
    assert score.confusion == score.task.score(*stored).confusion
    precision = reference.average_precision_score(is_own, log_odds(outputs, 1))
    assert score.average_precision == pytest.approx(precision, abs=0.002)
    assert (score.mean_risk, score.true_rate) == pytest.approx((risk.mean(), is_own.mean()))
    gaps = np.bincount((risk * 10).astype(int).clip(max=9), risk - is_own)
    assert score.calibration_error == pytest.approx(np.abs(gaps).sum() / len(y))


def test_the_threshold_is_the_mean_risk_unless_that_would_miss_most():
    outputs, y = sample(0, shape="narrow")
    score = Classification(2).score(outputs, y)
    assert score.best_threshold() == pytest.approx(score.mean_risk, rel=0.06)
    outputs[:50, 1] += 10
    skewed = Classification(2).score(outputs, y)
    assert skewed.at(skewed.mean_risk).sensitivity < 0.5
    assert skewed.at(skewed.best_threshold()).sensitivity > 0.5
    assert Classification(2).score(*sample(0, rate=0.3)).best_threshold() is None


@pytest.mark.parametrize(
    "pair", ["0/1", "no/yes", "False/True", "healthy/disease", "normal/abnormal", "not_fraud/fraud"]
)
def test_the_positive_class_follows_from_the_names(pair):
    task = Classification(2, tuple(sorted(pair.split("/"))))
    assert task.score(*sample(0, rate=0.5)).positive == pair.split("/")[1]


def test_classes_with_no_record_are_named_and_leave_figures_undefined():
    score = Classification(2, ("no", "yes")).score(torch.zeros(3, 2), torch.tensor([0, 0, 0]))
    assert score.missing_classes == ["yes"] and score.best_threshold() is None
    assert not {"auc", "sensitivity", "precision"} & score.figures().keys()


def test_regression_matches_scikit_learn_in_the_labels_units():
    y, noise = torch.randn(2, 500, generator=torch.Generator().manual_seed(0))
    task, outputs = Regression(2e5, 1e4), (y + noise / 2)[:, None]
    score, pair = federated(task, outputs, y), (y.double() * 1e4 + 2e5, task.predict(outputs))
    assert score.r2 == pytest.approx(reference.r2_score(*pair))
    assert score.rmse**2 == pytest.approx(reference.mean_squared_error(*pair))
    assert score.mae == pytest.approx(reference.mean_absolute_error(*pair))
    assert task.score(outputs, torch.full((500,), 0.3)).r2 is None


def test_a_site_is_below_chance_only_if_the_model_is_backwards_there():
    task, (outputs, y) = Classification(2), sample(0)
    total = task.score(outputs, y)
    assert total.telling_figure in task.score(outputs, 1 - y).below_chance()
    assert total.telling_figure not in task.score(outputs[y == 1], y[y == 1]).below_chance()
    labels, task = torch.linspace(2, 2.1, 20), Regression()
    alike = task.score(labels[:, None] - 0.3, labels)
    assert alike.r2 < 0 and not alike.below_chance()
    assert task.score(-labels[:, None], labels).below_chance() == [alike.telling_figure]


@pytest.mark.parametrize(("classes", "most"), [(2, 1e5), (20, 5e5), (77, 2e3), (10_000, 2e5)])
def test_sums_are_small(classes, most):
    assert size_of(Classification(classes).sums_layout) < most


@pytest.mark.parametrize("name", ["classes", "calibration", "confusion", "ranks"])
@pytest.mark.parametrize(
    "damage",
    [torch.neg, lambda t: t * 2, lambda t: t * torch.nan, lambda t: t[1:], torch.Tensor.float],
)
def test_impossible_sums_are_refused(name, damage):
    task = Classification(2)
    sums = task.score(*sample(0)).sums
    with pytest.raises(MalformedError):
        task.score_from(sums | {name: damage(sums[name])})


@pytest.mark.parametrize("task", [Classification(2), Classification(3), Regression()])
def test_a_model_of_nan_has_diverged(task):
    score = task.score(torch.full((4, task.outputs), torch.nan), torch.tensor([0, 1, 0, 1]))
    with pytest.raises(DivergedError):
        task.score_from(score.sums)
