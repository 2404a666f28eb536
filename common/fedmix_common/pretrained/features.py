"""One pass of a frozen backbone over many records."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedmix_common.cores import available_cores
from fedmix_common.data.backbone import PADDING, Backbone
from fedmix_common.devices import has_bf16_instructions, use_threads
from fedmix_common.errors import InputError
from fedmix_common.pretrained.encoder import encoder_of
from fedmix_common.progress import progress

_TOKENS_A_BATCH = 2048  # on a CPU, larger batches leave its cache
_PIXELS_A_BATCH = 8 * 224**2
_GPU_BATCHES = 16
_HEAVY = 5_000_000  # weights

Batch = tuple[np.ndarray, Tensor]  # the rows, and the encoder's inputs


@dataclass(frozen=True)
class Hardware:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    threads: int = field(default_factory=available_cores)
    may_round: bool = True  # to bf16, for a heavy backbone on a CPU that is built for it
    # A record that the backbone fails on gets NaN. A crafted one could ask for a record by failing.
    blanks_failures: bool = False

    @property
    def uses_bf16(self) -> bool:
        return self.may_round and self.device.type == "cpu" and has_bf16_instructions()

    def batch(self, on_a_cpu: int) -> int:
        return max(1, on_a_cpu * (1 if self.device.type == "cpu" else _GPU_BATCHES))


def image_batches(
    images: Iterable[np.ndarray], backbone: Backbone, hardware: Hardware
) -> Iterator[Batch]:
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (backbone.mean, backbone.std))
    size, start, waiting = hardware.batch(_PIXELS_A_BATCH // backbone.size**2), 0, iter(images)
    while some := [image for _, image in zip(range(size), waiting, strict=False)]:
        yield np.arange(start, start + len(some)), (torch.from_numpy(np.stack(some)) - mean) / std
        start += len(some)


def token_batches(tokens: np.ndarray, hardware: Hardware) -> Iterator[Batch]:
    """The longest texts first, in batches of about as many tokens."""
    lengths = np.concatenate(
        [(part != PADDING).sum(1) for part in np.array_split(tokens, len(tokens) // 4096 + 1)]
    )
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        size = max(1, hardware.batch(_TOKENS_A_BATCH) // max(1, lengths[order[0]]))
        rows, order = order[:size], order[size:]
        yield rows, torch.from_numpy(tokens[rows]).long()


def fill_features(
    out: np.ndarray, batches: Iterable[Batch], backbone: Backbone, hardware: Hardware
) -> None:
    """A batch for each core, and not all cores on each batch: no count of cores changes a bit."""
    encoder = encoder_of(backbone).to(hardware.device)
    rounds = hardware.uses_bf16 and sum(map(torch.numel, encoder.parameters())) > _HEAVY

    def fill(rows: np.ndarray, x: Tensor) -> int:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=rounds):
            features = encoder(x.to(hardware.device))
        if features.shape[1] != backbone.width or not features.isfinite().all():
            raise InputError(f"The pretrained model {backbone.name} gives unusable features.")
        out[rows] = features.cpu().numpy()
        return len(rows)

    def fill_or_blank(rows: np.ndarray, x: Tensor) -> int:
        try:
            fill(rows, x)
        except (InputError, IndexError, RuntimeError, ValueError):
            if len(rows) == 1:
                out[rows] = np.nan
            for index in range(len(rows) if len(rows) > 1 else 0):
                fill_or_blank(rows[index : index + 1], x[index : index + 1])
        return len(rows)

    work = fill_or_blank if hardware.blanks_failures else fill
    threads, before = (
        hardware.threads if hardware.device.type == "cpu" else 1,
        torch.get_num_threads(),
    )
    running: deque[Future[int]] = deque()
    try:
        with (
            progress(f"Computing features with {backbone.name}", len(out)) as advance,
            ThreadPoolExecutor(threads, initializer=use_threads, initargs=(1,)) as pool,
        ):
            for batch in batches:
                running.append(pool.submit(work, *batch))
                if len(running) > threads:
                    advance(running.popleft().result())
            for each in running:
                advance(each.result())
    finally:
        torch.set_num_threads(before)  # the pool's threads have set it for the process
