"""The report's bar charts, as rows for a template."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rich.filesize import decimal

from fedmix.wording import duration
from fedmix_common.figures import Metric, shown
from fedmix_server.storage.metrics import RoundMetrics

_MOST_LISTED = 30
_LOWEST_LISTED = 10
_PHASES = {
    "statistics": "Pooling column statistics",
    "means": "Exchanging means",
    "train": "Training and transfer",
    "aggregate": "Aggregating",
    "evaluate": "Evaluating at sites",
    "fine-tune": "Fine-tuning at clients",
    "compare": "Training alone, to compare",
    "record": "Waiting to evaluate and save",
}
_PAYLOADS = {
    "model": "Model, to workers",
    "base": "Frozen base, to workers",
    "pool": "Pool, to workers",
    "message": "Method's messages, to workers",
    "drift": "Corrections, to workers",  # SCAFFOLD's messages, in folders of format 1
    "state": "Clients' state, both ways",
    "update": "Updates, from workers",
    "extras": "Method's extras, from workers",
    "statistics": "Column statistics, from sites",
    "means": "Means, from workers",
    "scores": "Scores, from workers",
}


@dataclass(frozen=True)
class Bar:
    label: str
    length: float  # from 0 to 1
    text: str


@dataclass(frozen=True)
class Chart:
    caption: str
    bars: list[Bar]


def score_charts(scores: Mapping[str, float], metric: Metric = "accuracy") -> list[Chart]:
    """A bar for each, or for many their distribution and the worst."""
    bars = [Bar(name, max(score, 0.0), shown(metric, score)) for name, score in scores.items()]
    if len(bars) <= _MOST_LISTED:
        return [Chart("", bars)] if bars else []
    tenths = Counter(min(int(10 * bar.length), 9) for bar in bars)
    counts = {f"{10 * tenth} to {10 * tenth + 10}%": tenths[tenth] for tenth in range(10)}
    lowest = sorted(bars, key=lambda bar: scores[bar.label])[:_LOWEST_LISTED]
    return [
        Chart(f"How many of the {len(bars):,} score", _shares(counts, "{:,}".format)),
        Chart("The lowest", lowest),
    ]


def cost_charts(rounds: Sequence[RoundMetrics]) -> list[Chart]:
    """Where time and bytes went, in the rounds that recorded it."""
    seconds: dict[str, float] = defaultdict(float)
    sizes: Counter[str] = Counter()
    for metrics in rounds:
        for phase, spent in metrics.phase_seconds.items():
            seconds[_PHASES.get(phase, phase)] += spent
        sizes.update({_PAYLOADS.get(kind, kind): n for kind, n in metrics.tensor_bytes.items()})
    if not seconds:
        return []
    total = sum(metrics.wall_seconds for metrics in rounds if metrics.phase_seconds)
    seconds["Other"] = max(0.0, total - sum(seconds.values()))
    return [
        Chart("Time", _shares(seconds, duration)),
        Chart("Bytes of tensors", _shares(sizes, lambda size: decimal(int(size)))),
    ]


def _shares(amounts: Mapping[str, float], in_words: Callable[[float], str]) -> list[Bar]:
    total = sum(amounts.values()) or 1
    return [Bar(label, amount / total, in_words(amount)) for label, amount in amounts.items()]
