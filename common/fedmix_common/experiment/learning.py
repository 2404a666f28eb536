"""The tables that say what a client computes, from `[model]` to `[personal]`."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, JsonValue, PositiveInt

from fedmix_common.experiment.section import Only, Section

if TYPE_CHECKING:
    from fedmix_common.experiment.schema import Experiment

MEAN_METHODS = ("naivemix", "fedmix")
MIXING_METHODS = ("localmix", "globalmix", *MEAN_METHODS)
_METHODS = ("fedavg", "fedprox", *MIXING_METHODS, "alone", "pooled")
TABLE_MODELS = ("table", "additive", "linear")
_NETWORKS = ("mlp", "cnn", "cnn-small", "lenet5", "lenet-small", "vgg", "lstm")
_MODELS = ("auto", *TABLE_MODELS, *_NETWORKS)
_WITH_MEANS = Only("method.name", *MEAN_METHODS, "custom")
_GROUPS = Only("means.kind", "groups")
_MIXING = Only("method.name", *MIXING_METHODS)
_PRETRAINED = Only("model.name", "auto", "hf:REPO")


class Model(Section):
    name: str = Field("mlp", pattern=rf"^({'|'.join(_MODELS)}|custom|hf:.+|.+:[A-Za-z_]\w*)$")
    """auto, table, additive, linear, mlp, cnn, cnn-small, lenet5, lenet-small, vgg, lstm,
    `torchvision:NAME`, a pretrained `hf:REPO` or `hf:./FOLDER`, or a factory `FILE.py:NAME`. For
    your own data the default is auto."""
    tune: Annotated[Literal["head", "lora", "all"], _PRETRAINED] = "head"
    """What is trained of a pretrained model: a new head, and after that LoRA's adapters or all."""
    weights: str | None = None
    """Initial weights: a safetensors file, or a `state_dict` in a `.pth` or `.pt` file."""

    @property
    def is_custom(self) -> bool:
        """Whether building it runs a user's code, which a worker takes only from its owner."""
        is_factory = ":" in self.name and self.name.rpartition(":")[0] != "torchvision"
        return self.name == "custom" or (is_factory and not self.is_pretrained)

    @property
    def is_pretrained(self) -> bool:
        return self.name.startswith("hf:")

    @property
    def source(self) -> str:
        """A pretrained model's repository or folder."""
        return self.name.removeprefix("hf:")

    @property
    def is_tuned(self) -> bool:
        return self.tune != "head"

    @property
    def follows_data(self) -> bool:
        """Whether the data decides its shape and its training."""
        return self.name in ("auto", *TABLE_MODELS) or self.is_pretrained


class Method(Section):
    name: str = Field("fedmix", pattern=rf"^({'|'.join(_METHODS)}|custom|.+\.py:[A-Za-z_]\w*)$")
    """fedmix, fedavg, fedprox, naivemix, localmix, globalmix, alone, pooled or `FILE.py:CLASS`."""
    options: Annotated[dict[str, JsonValue], Only("method.name", "custom")] = Field({})
    """The arguments of your own method's class, as in `--set method.options.tau=0.5`."""
    lam: Annotated[float, _MIXING] = Field(0.05, ge=0, lt=1)
    """The weight of the foreign record or mean. `tuned` sets 0.01 for class centres of own data."""
    expand: Annotated[Literal["logits", "loss", "none"], Only("method.name", "fedmix")] = "logits"
    """What FedMix expands: the logits (our variant), the loss (the paper), or nothing (control)."""
    mu: float = Field(0.0, ge=0)
    """The weight of the proximal term, for any method. It is 0.1 for `fedprox`."""
    layer: Annotated[str | None, _MIXING] = None
    """Mix the output of this named layer, not the input."""

    @property
    def is_custom(self) -> bool:
        return self.name not in _METHODS

    def problems(self, experiment: "Experiment") -> Iterator[str]:
        if self.name == "fedprox" and not self.mu:
            yield "fedprox needs method.mu above 0"
        if self.name in ("globalmix", "pooled") and experiment.is_sites_run:
            yield f"{self.name} reads other clients' records, so a sites run cannot use it"
        if self.name == "globalmix" and experiment.partition.clients < 2:
            yield "globalmix needs at least 2 clients"


class Means(Section):
    kind: Annotated[Literal["groups", "centres"], _WITH_MEANS] = "groups"
    """The paper's means of groups of each client's records, or class centres summed over clients.
    On your own data the default is `centres`, unless another key needs groups."""
    group_size: Annotated[PositiveInt | Literal["all"], _GROUPS] = "all"
    """Records in each mean: the paper's M_k. Under rehearsal, the default is 10."""
    grouping: Annotated[Literal["random", "class"], _GROUPS] = "random"
    """Whether a group is drawn at random or from one class, as under rehearsal by default."""
    cutoff: Annotated[int, _WITH_MEANS] = Field(0, ge=0)
    """A client with fewer records sends no mean."""
    noise: Annotated[float, _GROUPS] = Field(0.0, ge=0)
    """Standard deviation of Gaussian noise on the means. It gives no privacy guarantee."""
    fold: Annotated[PositiveInt | Literal["all"], _GROUPS] = 1
    """The coordinator averages random groups of this many means, or `all` by their records."""
    source: Annotated[Literal["pool", "own", "noise", "none"], _WITH_MEANS] = "pool"
    """What a client gets. `own` and `noise` are controls. Your method at sites gets `none`."""
    rehearse: Annotated[float, Only("method.name", *MEAN_METHODS)] = Field(0.0, ge=0)
    """The weight of means that join each batch as records. `tuned` sets 0.1 on public images.
    Centres then come with signed sums, to which each site must consent."""
    rehearse_centres: Annotated[float, Only("means.kind", "centres")] = Field(0.0, ge=0)
    """Without `rehearse`: the weight of the noisy centres that join each batch, for classes that
    a client lacks. It shares nothing more. `tuned` sets 0.04."""
    epsilon: Annotated[float | None, _WITH_MEANS] = Field(None, gt=0)
    """The record-level differential privacy budget of the means."""
    delta: Annotated[float, _WITH_MEANS] = Field(1e-5, gt=0, lt=1)
    """The delta that goes with `epsilon`."""

    def needs_groups(self, experiment: "Experiment") -> bool:
        return (
            (self.group_size, self.grouping, self.noise, self.fold) != ("all", "random", 0, 1)
            or self.source in ("own", "noise")
            or experiment.method.layer is not None
        )

    def problems(self, experiment: "Experiment") -> Iterator[str]:
        if self.kind == "centres":
            if experiment.method.layer or self.source in ("own", "noise"):
                yield 'method.layer and the controls of means.source need means.kind = "groups"'
            if self.rehearse_centres and not self.can_rehearse_centres(experiment):
                yield (
                    "means.rehearse_centres needs classes, and fedmix or naivemix with a pool, "
                    'and does not combine with method.expand = "loss"'
                )
        if self.rehearse and experiment.method.name in MEAN_METHODS:
            yield from self.obstacles_to_rehearsal(experiment)
        elif self.epsilon is not None:
            if self.grouping == "class":
                yield "means.epsilon needs groups that do not depend on the data: grouping = random"
            if experiment.method.layer:
                yield "means.epsilon covers one release, but hidden-state means go every round"
            if experiment.data.source == "shakespeare":
                yield "means.epsilon cannot protect overlapping text windows"

    def can_rehearse_centres(self, experiment: "Experiment") -> bool:
        return (
            (self.kind, self.source) == ("centres", "pool")
            and experiment.data.task == "classification"
            and experiment.method.name in MEAN_METHODS
            and experiment.method.expand != "loss"
        )

    def obstacles_to_rehearsal(self, experiment: "Experiment") -> Iterator[str]:
        if self.source != "pool":
            yield 'means.rehearse needs means.source = "pool"'
        elif (self.kind, self.group_size) == (
            "groups",
            "all",
        ) and "group_size" in self.model_fields_set:
            yield "means.rehearse needs a pool of many means: set means.group_size, such as to 10"
        if experiment.data.task == "regression":
            yield "means.rehearse keeps classes that a client lacks, and a regression has none"
        if self.fold == "all":
            yield 'means.rehearse needs a pool of many means, and not means.fold = "all"'
        if experiment.method.layer or experiment.data.source == "shakespeare":
            yield "means.rehearse needs means of inputs, not of hidden states or text"
        if self.epsilon or self.noise:
            yield "means.rehearse would amplify the noise on the means: set it to 0"
        if experiment.method.expand == "loss":
            yield 'means.rehearse does not combine with method.expand = "loss"'


class Train(Section):
    epochs: int = Field(2, ge=1)
    """Passes over a client's records in a round."""
    steps: int | None = Field(None, ge=1)
    """A fixed number of batches for each client in a round, in place of `epochs`."""
    batch_size: int = Field(10, ge=1)
    """Records in a step."""
    fit_batches: bool = False
    """Shrink a client's batches, down to 8 records, so that its `steps` make about one epoch."""
    optimiser: Literal["sgd", "adamw"] = "sgd"
    """Each client's optimiser. Its state starts from zero in each round."""
    lr: float = Field(0.01, gt=0)
    """The learning rate, before the schedule lowers it. It is 0.001 for `adamw`."""
    schedule: Literal["decay", "cosine"] = "decay"
    """How the rate falls over the rounds. A `cosine` run cannot be extended."""
    lr_decay: Annotated[float, Only("train.schedule", "decay")] = Field(0.999, gt=0, le=1)
    """The rate is multiplied by this after each round."""
    warmup: int = Field(0, ge=0)
    """Rounds in which the rate first rises in equal steps to `lr`."""
    momentum: Annotated[float, Only("train.optimiser", "sgd")] = Field(0.0, ge=0, lt=1)
    """SGD's momentum."""
    weight_decay: float = Field(0.0, ge=0)
    """SGD's L2 penalty, or AdamW's decoupled decay."""
    augment: bool = False
    """Crop and flip training images at random."""
    logit_adjust: Annotated[bool, Only("method.name", *_METHODS)] = False
    """Shift the local-label term's logits by the log of the client's prior over the pool's."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The arithmetic of local training. `auto` is bf16 for heavy CNNs on CPUs built for it."""
    engine: Literal["auto", "eager"] = "auto"
    """`eager` forces the plain PyTorch loop. `auto` replays recorded steps where that is safe."""

    def for_client(self, records: int) -> "Train":
        if not (self.fit_batches and self.steps):
            return self
        size = 2 ** round(math.log2(max(8, records / self.steps)))  # few sizes, so few recordings
        return self.model_copy(update={"batch_size": min(size, self.batch_size, records)})

    def lr_in(self, round_number: int, rounds: int) -> float:
        if round_number <= self.warmup:
            return self.lr * round_number / self.warmup
        elapsed = round_number - self.warmup - 1
        if self.schedule == "cosine":
            return self.lr * (1 + math.cos(math.pi * elapsed / (rounds - self.warmup))) / 2
        return self.lr * self.lr_decay**elapsed

    def problems(self, experiment: "Experiment") -> Iterator[str]:
        if self.logit_adjust and experiment.data.task == "regression":
            yield "train.logit_adjust needs classes, and data.task is regression"
        if self.augment and experiment.data.source == "shakespeare":
            yield "train.augment crops and flips images, and shakespeare is text"


class Personal(Section):
    epochs: int | None = Field(None, ge=0)
    """If set, each client fine-tunes the final model for so long, and scores it on its own data."""
    holdout: float = Field(0.2, gt=0, lt=1)
    """In a benchmark, the share of each client's records that is then kept for that score."""
