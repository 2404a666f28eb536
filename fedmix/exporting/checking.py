"""Compare an exported file's answers with the model's, on random inputs."""

import os

import numpy as np
import torch
from numpy.typing import NDArray

from fedmix.exporting.network import INPUTS, Network, first_line, unexportable
from fedmix.exporting.tables import CATEGORIES, TOKENS
from fedmix_common.data.backbone import PADDING
from fedmix_common.data.schema import DataSchema

_BATCHES = (1, 8)  # neither is the size that was traced
_KNOWN_TOKENS = 10  # any vocabulary has so many
_TOLERANCE = 1e-3  # of a probability, or of the label's standard deviation


def check(content: bytes, network: Network) -> None:
    schema, random = network.schema, np.random.default_rng(0)
    stored = [_random_inputs(schema, size, random) for size in _BATCHES]
    answers = _answers(content, [_feed(schema, x) for x in stored])
    tolerance = _TOLERANCE * (schema.target[1] if schema.target else 1)
    for x, found in zip(stored, answers, strict=True):
        with torch.no_grad():
            wanted = network(torch.from_numpy(x)).numpy()
        if found.shape != wanted.shape or not np.allclose(found, wanted, atol=tolerance):
            raise unexportable("the file's answers differ from the model's.")


def _answers(
    content: bytes, feeds: list[dict[str, NDArray[np.generic]]]
) -> list[NDArray[np.float32]]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or importing it reports to its maker
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised as well
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        return [session.run(None, feed)[0] for feed in feeds]
    except Exception as error:  # onnxruntime's have no base class of their own
        raise unexportable(f"onnxruntime cannot run the file: {first_line(error)}") from error


def _random_inputs(
    schema: DataSchema, size: int, random: np.random.Generator
) -> NDArray[np.float32]:
    """In stored units, with gaps."""
    shape = (size, *schema.input_shape)
    if schema.kind == "text":
        return random.integers(len(schema.classes), size=shape).astype(np.float32)
    x = (random.normal(size=shape).swapaxes(1, -1) * schema.std + schema.mean).swapaxes(1, -1)
    x[random.random(shape) < 0.1] = np.nan
    for column, place in schema.places():
        if column.is_text:
            is_padding = np.arange(column.width) >= random.integers(1, column.width, (size, 1))
            tokens = random.integers(_KNOWN_TOKENS, size=is_padding.shape)
            x[:, place] = np.where(is_padding, PADDING, tokens)
        elif column.categories is not None:
            x[:, place] = random.integers(-1, column.width, (size, 1)) == np.arange(column.width)
    return np.ascontiguousarray(x, np.float32)


def _feed(schema: DataSchema, x: NDArray[np.float32]) -> dict[str, NDArray[np.generic]]:
    """Stored inputs as the file takes them."""
    if not schema.columns:
        return {INPUTS: x}
    feed: dict[str, NDArray[np.generic]] = {}
    if names := [
        np.array(["", *column.categories], object)[
            x[:, place].astype(int) @ np.arange(1, column.width + 1)
        ]
        for column, place in schema.places()
        if column.categories is not None and not column.is_text
    ]:
        feed[CATEGORIES] = np.column_stack(names)
    if tokens := [x[:, place] for column, place in schema.places() if column.is_text]:
        feed[TOKENS] = np.stack(tokens, axis=1).astype(np.int64)
    if schema.numeric_inputs or not tokens:
        feed[INPUTS] = x[:, schema.numeric_inputs]
    return feed
