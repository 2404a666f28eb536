"""The tables that say what a client computes: `[model]`, `[method]`, `[means]` and `[train]`."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from fedmix_common.experiment.section import Only, Section

MEAN_METHODS = ("naivemix", "fedmix")
MIXING_METHODS = ("localmix", "globalmix", *MEAN_METHODS)
_WITH_MEANS = Only("method.name", *MEAN_METHODS)
_MIXING = Only("method.name", *MIXING_METHODS)


class Model(Section):
    name: str = Field(
        "mlp", pattern=r"^(mlp|cnn|lenet5|lenet-small|vgg|lstm|custom|.+:[A-Za-z_]\w*)$"
    )
    """mlp, cnn, lenet5, lenet-small, vgg, lstm, `torchvision:NAME` or a factory `FILE.py:NAME`."""
    weights: str | None = None
    """Initial weights: a safetensors file, or a `state_dict` in a `.pth` or `.pt` file."""

    @property
    def is_custom(self) -> bool:
        """Whether building it runs a user's code, which a worker takes only from its owner."""
        return self.name == "custom" or (
            ":" in self.name and self.name.rpartition(":")[0] != "torchvision"
        )


class Method(Section):
    name: Literal["fedavg", "fedprox", "localmix", "naivemix", "fedmix", "globalmix"] = "fedmix"
    """The local loss."""
    lam: Annotated[float, _MIXING] = Field(0.05, ge=0, lt=1)
    """The weight of the foreign record or mean."""
    expand: Annotated[Literal["logits", "loss", "none"], Only("method.name", "fedmix")] = "logits"
    """What FedMix expands: the logits (our variant), the loss (the paper), or nothing (control)."""
    mu: float = Field(0.0, ge=0)
    """The weight of the proximal term, for any method. It is 0.1 for `fedprox`."""
    layer: Annotated[str | None, _MIXING] = None
    """Mix the output of this named layer, not the input."""


class Means(Section):
    group_size: Annotated[PositiveInt | Literal["all"], _WITH_MEANS] = "all"
    """Records in each mean: the paper's M_k. Under rehearsal, the default is 10."""
    grouping: Annotated[Literal["random", "class"], _WITH_MEANS] = "random"
    """Whether a group is drawn at random or from one class, as under rehearsal by default."""
    cutoff: Annotated[int, _WITH_MEANS] = Field(0, ge=0)
    """A client with fewer records sends no mean."""
    noise: Annotated[float, _WITH_MEANS] = Field(0.0, ge=0)
    """Standard deviation of Gaussian noise on the means. It gives no privacy guarantee."""
    fold: Annotated[int, _WITH_MEANS] = Field(1, ge=1)
    """The coordinator averages random groups of this many means."""
    source: Annotated[Literal["pool", "own", "noise"], _WITH_MEANS] = "pool"
    """What a client mixes with. `own` means and random `noise` are the paper's controls."""
    rehearse: Annotated[float, _WITH_MEANS] = Field(0.0, ge=0)
    """The weight of means that join each batch as records. `tuned` sets 0.1 on public images."""
    epsilon: Annotated[float | None, _WITH_MEANS] = Field(None, gt=0)
    """The record-level differential privacy budget of the means."""
    delta: Annotated[float, _WITH_MEANS] = Field(1e-5, gt=0, lt=1)
    """The delta that goes with `epsilon`."""


class Train(Section):
    epochs: int = Field(2, ge=1)
    """Passes over a client's records in a round."""
    batch_size: int = Field(10, ge=1)
    """Records in a step."""
    lr: float = Field(0.01, gt=0)
    """SGD's learning rate in the first round."""
    lr_decay: float = Field(0.999, gt=0, le=1)
    """The rate is multiplied by this after each round."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """SGD's momentum, which starts from zero in each round."""
    weight_decay: float = Field(0.0, ge=0)
    """SGD's L2 penalty."""
    augment: bool = False
    """Crop and flip training images at random."""
    logit_adjust: bool = False
    """Shift the local-label term's logits by the log of the client's prior over the pool's."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The arithmetic of local training. `auto` is bf16 for heavy CNNs on CPUs built for it."""

    def rate_in(self, round_number: int) -> float:
        return self.lr * self.lr_decay ** max(0, round_number - 1)
