"""What a run's inputs and labels mean. It is stored with the run and sent to every worker."""

from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor


class DataSchema(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    kind: Literal["image", "array", "text"]
    input_shape: tuple[int, ...]  # (channels, height, width) for images; (window,) for text
    classes: tuple[str, ...]  # for text, these are also the input symbols
    # In stored units, for each entry of an input's first axis, or one for all. Text has none.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    # Limits on stored values that hold for any record. Differential privacy needs them.
    bounds: tuple[float, float] | None = None

    def standardise(self, x: Tensor) -> Tensor:
        """Turn a batch of stored inputs into the model's inputs."""
        if self.kind == "text":
            return x.long()
        shape = (-1, *[1] * (len(self.input_shape) - 1))
        mean = torch.tensor(self.mean, device=x.device).view(shape)
        std = torch.tensor(self.std, device=x.device).view(shape)
        return (x.float() - mean) / std
