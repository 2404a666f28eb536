"""What all tables of an experiment have in common."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from fedmix_common.experiment.schema import Experiment


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )

    def problems(self, experiment: "Experiment") -> Iterator[str]:
        """What is wrong with this table's keys, given the rest."""
        return iter(())


class Only:
    """Marks a key that has a meaning only while another key has one of `values`."""

    def __init__(self, key: str, *values: str) -> None:
        self.key = key
        self.values = values

    def allows(self, value: object) -> bool:
        """`custom` stands for any `FILE.py:NAME`, and `hf:REPO` for any pretrained model."""
        if str(value).startswith("hf:"):
            return "hf:REPO" in self.values
        return ("custom" if ":" in str(value) else value) in self.values

    def __str__(self) -> str:
        return f"{self.key} is {' or '.join(self.values)}"
