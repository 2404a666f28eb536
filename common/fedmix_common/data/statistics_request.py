"""The two sums by which a sites run learns its scales and quantiles."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from fedmix_common.data.moments import measured, sums_shape
from fedmix_common.data.scaling import histograms_shape
from fedmix_common.data.schema import DataSchema
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.data import MAX_VALUE

_Size = Annotated[float, Field(ge=0, le=4 * MAX_VALUE)]
_Mean = Annotated[float, Field(ge=-4 * MAX_VALUE, le=4 * MAX_VALUE)]


class StatisticsRequest(BaseModel):
    """Without `totals` it asks for moments. With them, for histograms and the check of units."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    layout: DataSchema
    totals: tuple[tuple[Annotated[int, Field(ge=0, le=2**53)], _Mean, _Size], ...] | None = None

    def shapes(self, experiment: Experiment) -> dict[str, tuple[int, ...]]:
        """Of the answer's tensors, which are all of whole numbers."""
        if self.totals is None:
            return {"moments": sums_shape(self.layout)}
        return {
            "histograms": histograms_shape(self.layout, experiment),
            "gaps": (len(measured(self.layout)),),  # 1 where the site's units look different
            "wide gaps": (len(measured(self.layout)),),
            "other depth": (1,),
        }
