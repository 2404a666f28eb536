"""Each round's metrics, as TensorBoard scalars."""

from functools import partial
from pathlib import Path

from fedmix_common.errors import InputError
from fedmix_server.storage.metrics import RoundMetrics


class Board:
    def __init__(self, folder: Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise InputError(
                "TensorBoard is not installed. In your clone of fedmix, run: "
                "pip install -e '.[tensorboard]'"
            ) from None
        self._open = partial(SummaryWriter, str(folder))
        self._writer: SummaryWriter | None = None

    def add(self, metrics: RoundMetrics) -> None:
        # Opened late: by now the run folder is ours, and we know which rounds a resume repeats.
        self._writer = self._writer or self._open(purge_step=metrics.round)
        scalars: dict[str, float | None] = {
            **metrics.values(),
            "loss/train": metrics.loss,
            "loss/test": metrics.test_loss,
            "loss/validation": metrics.validation_loss,
            "round/seconds": metrics.wall_seconds,
            "round/clients": metrics.clients,
        }
        for tag, value in scalars.items():
            if value is not None:
                self._writer.add_scalar(tag, value, metrics.round)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
