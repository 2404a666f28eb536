"""The part of an exported graph that torch writes: from stored inputs to answers."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import onnx
import torch
from torch import Tensor, nn

from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.models.outputs import as_logits
from fedmix_common.tasks import task_of

INPUTS = "inputs"
_OPSET = 20  # the first with regular expressions
_MAX_BYTES = 2 * 10**9  # a protobuf message holds 2 GiB


class Network(nn.Module):
    def __init__(self, model: nn.Module, schema: DataSchema) -> None:
        super().__init__()
        self.model, self.schema, self._task = model, schema, task_of(schema)
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        scaled = self.schema.standardise(x).masked_fill(x.isnan(), 0)  # a gap is the mean
        # A model's `squeeze()` would take the batch's axis from a batch of one.
        outputs = as_logits(self.model(scaled)).float().reshape(-1, self._task.outputs)
        return self._task.predict(outputs).float() if self.schema.target else outputs.softmax(1)


def to_onnx(network: Network) -> onnx.ModelProto:
    if sum(tensor.nbytes for tensor in (*network.parameters(), *network.buffers())) > _MAX_BYTES:
        raise InputError("The model is over 2 GB, the most that one ONNX file holds.")
    try:
        with _quietly():
            program = torch.onnx.export(
                network,
                (torch.zeros(3, *network.schema.input_shape),),
                input_names=[INPUTS],
                output_names=["values" if network.schema.target else "probabilities"],
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise unexportable(f"torch cannot export it: {first_line(error)}") from error
    assert program is not None
    exported: onnx.ModelProto = program.model_proto
    _forget_source(exported.graph)
    return exported


def unexportable(reason: str) -> InputError:
    return InputError(
        f"The model cannot be written as ONNX, since {reason}\nIn eval mode, its forward must use "
        "only torch's operations, draw nothing at random, and not branch on a tensor's values or "
        "the batch's size. `fedmix predict` and fedmix.load_model have no such limits."
    )


def first_line(error: BaseException) -> str:
    """Of the original cause, which exporters wrap in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:300]


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and prints whole graphs when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _forget_source(graph: onnx.GraphProto) -> None:
    """torch notes each node's stack trace, with this machine's paths and the user's code."""
    graph.ClearField("metadata_props")
    for node in graph.node:
        node.ClearField("metadata_props")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _forget_source(attribute.g)
