"""The part of an exported graph that turns a table's cells into stored inputs."""

from contextlib import suppress
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from fedmix.exporting.network import INPUTS
from fedmix.exporting.spellings import any_of, patterns
from fedmix_common.data.schema import DataSchema
from fedmix_common.experiment.data import Data

CATEGORIES, TOKENS = "categories", "tokens"


class _Nodes:
    """Nodes in the order that they run. Each method returns the name of the new value."""

    def __init__(self) -> None:
        self.all: list[NodeProto] = []

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"table/{len(self.all)}"
        self.all.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(self, value: object, dtype: type) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def distinct(self, cells: str) -> tuple[str, str]:
        """The distinct cells as a column, and each cell's row in it."""
        values = self.add("Unique", cells)
        self.all[-1].output.extend(["", rows := f"{values}/rows"])
        return self.add("Unsqueeze", values, self.constant([1], np.int64)), rows


def add_columns(graph: GraphProto, schema: DataSchema, data: Data) -> None:
    """Make a graph of stored inputs take numbers, categories and tokens instead."""
    nodes, gaps = _Nodes(), [str(cell) for cell in data.missing or ()]
    numbers = sum(column.categories is None for column in schema.columns)
    lists = [c.categories for c in schema.columns if c.categories is not None and not c.is_text]
    texts = [column for column in schema.columns if column.is_text]
    has_numbers = numbers or not texts
    parts = [_numbers(nodes, gaps)] if has_numbers else []
    for index, names in enumerate(lists):
        if names:
            parts.append(_one_hot(nodes, index, patterns(names, data.spellings), gaps))
    if texts:
        parts.append(nodes.add("Flatten", nodes.add("Cast", TOKENS, to=TensorProto.FLOAT)))
    # The parts have numbers first and tokens last, and the model has the table's order.
    ranks = [(c.categories is not None) + c.is_text for c in schema.columns for _ in c.values]
    order = nodes.constant(np.argsort(ranks, kind="stable").argsort(), np.int64)
    stored = nodes.add("Gather", nodes.add("Concat", *parts, axis=1), order, axis=1)

    _rename_input(graph, stored)
    for node in reversed(nodes.all):
        graph.node.insert(0, node)
    graph.input[0].type.tensor_type.shape.dim[1].dim_value = numbers
    if not has_numbers:
        del graph.input[0]
    if lists:
        shape: list[str | int] = ["batch", len(lists)]
        graph.input.append(helper.make_tensor_value_info(CATEGORIES, TensorProto.STRING, shape))
    if texts:
        shape = ["batch", len(texts), texts[0].width]
        graph.input.append(helper.make_tensor_value_info(TOKENS, TensorProto.INT64, shape))


def _numbers(nodes: _Nodes, gaps: list[str]) -> str:
    """The numeric columns, with NaN for codes such as -999."""
    numbers = INPUTS
    for gap in gaps:
        with suppress(ValueError):
            is_gap = nodes.add("Equal", numbers, nodes.constant(float(gap), np.float32))
            numbers = nodes.add("Where", is_gap, nodes.constant(np.nan, np.float32), numbers)
    return numbers


def _one_hot(nodes: _Nodes, column: int, categories: list[str], gaps: list[str]) -> str:
    cells = nodes.add("Gather", CATEGORIES, nodes.constant(column, np.int64), axis=1)
    values, rows = nodes.distinct(cells)
    matches = [nodes.add("RegexFullMatch", values, pattern=pattern) for pattern in categories]
    is_set = nodes.add("Concat", *matches, axis=1)
    if gaps:
        is_gap = nodes.add("RegexFullMatch", values, pattern=any_of(gaps))
        is_set = nodes.add("And", is_set, nodes.add("Not", is_gap))
    return nodes.add("Gather", nodes.add("Cast", is_set, to=TensorProto.FLOAT), rows)


def _rename_input(graph: GraphProto, name: str) -> None:
    for node in graph.node:
        node.input[:] = [name if each == INPUTS else each for each in node.input]
