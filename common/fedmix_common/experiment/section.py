"""What all tables of an experiment have in common."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )


class Only:
    """Marks a key that has a meaning only while another key has one of `values`."""

    def __init__(self, key: str, *values: str) -> None:
        self.key = key
        self.values = values

    def __str__(self) -> str:
        return f"{self.key} is {' or '.join(self.values)}"
