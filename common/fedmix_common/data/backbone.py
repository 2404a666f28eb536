"""What a run knows of its pretrained model without loading it."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from fedmix_common.experiment.data import MAX_IMAGE_SIDE

MAX_TOKENS = 512
PADDING = -1  # after a text's last token
# Tokens are standardised like any input. This keeps them exact, and within the schema's `clip`.
TOKEN_SCALE = 2.0**16

Takes = Literal["images", "text"]
_Spread = Annotated[float, Field(gt=0)]


class Backbone(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: str = Field(max_length=200)  # for people only
    revision: str | None = Field(None, max_length=64)  # the hub's commit
    digest: str = Field(pattern=r"^[0-9a-f]{64}$")  # of its files
    takes: Takes
    width: int = Field(ge=1, le=2**14)  # of its features
    tokens: int = Field(MAX_TOKENS, ge=4, le=MAX_TOKENS)  # at which a text is cut
    size: int = Field(224, ge=4, le=MAX_IMAGE_SIDE)
    # The share of an image's shorter side that is kept. With None, all is squeezed into the square.
    crop: float | None = Field(None, gt=0, le=1)
    resample: int = Field(3, ge=0, le=5)  # as Pillow numbers its filters
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)  # of pixels from 0 to 255
    std: tuple[_Spread, _Spread, _Spread] = (1.0, 1.0, 1.0)

    @property
    def identity(self) -> str:
        """Equal for two backbones only if they give the same features."""
        return self.model_dump_json(exclude={"name", "revision"})
