"""Windows of text, and LEAF's JSON, which holds either those or arrays."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fedmix_common.data.files.arrays import Arrays, as_labels, label_values
from fedmix_common.data.files.raw_dataset import Array, Inputs, Labels, Named, RawDataset, Request
from fedmix_common.data.leaf import read_leaf
from fedmix_common.data.names import key_of
from fedmix_common.data.schema import DataSchema
from fedmix_common.data.windows import SYMBOLS, WINDOW, tokens_of
from fedmix_common.errors import InputError
from fedmix_common.experiment.data import Data


class Windows(Inputs):
    kind = "text"
    shape = (WINDOW,)

    def __init__(self, tokens: Array) -> None:
        self._tokens = tokens

    @classmethod
    def ending(cls, texts: Sequence[str]) -> "Windows":
        """The last window of each text, padded with spaces on the left."""
        ends = (text[-WINDOW:].rjust(WINDOW) for text in texts)
        return cls(np.stack([tokens_of(end, f"Text {n}") for n, end in enumerate(ends, 1)]))

    def __len__(self) -> int:
        return len(self._tokens)

    def batches(self, schema: DataSchema) -> Iterator[Array]:
        if (schema.kind, schema.input_shape, schema.classes) != (
            "text",
            self.shape,
            tuple(SYMBOLS),
        ):
            raise InputError("The inputs are text, but the run's are not.")
        yield self._tokens

    def identities(self) -> Iterable[bytes]:
        return (window.tobytes() for window in self._tokens)


def read_leaf_json(root: Path, files: list[Path], request: Request) -> RawDataset:
    leaf = read_leaf(root)
    inputs: Inputs
    labels: Labels
    if leaf.is_text and request.is_regression:
        raise InputError(f"{root} holds text, whose labels are symbols. Leave out data.task.")
    if leaf.is_text:
        inputs, labels = Windows(leaf.x), Named(tuple(SYMBOLS), leaf.y)
    else:
        inputs = Arrays({str(root): leaf.x}, request.data.layout)
        values = label_values(leaf.y, None, len(leaf.x), str(root), request)
        labels = as_labels(values, str(root), request)
    assert leaf.owners is not None
    users, codes = np.unique(leaf.owners, return_inverse=True)
    is_test = leaf.is_test if leaf.is_test.any() else None
    return RawDataset(inputs, labels, None, Named(tuple(users), codes), is_test=is_test)


def read_lines(file: Path, request: Request) -> RawDataset | None:
    """One text a line, for a finished run on text alone. None if the file is to be a table."""
    data, schema = request.data, request.schema
    if schema and schema.kind == "text":
        return RawDataset(Windows.ending(_lines(file, data)), None, None)
    if request.labelled or not schema or [each.is_text for each in schema.columns] != [True]:
        return None
    import pyarrow as pa

    from fedmix_common.data.files.raw_table import RawTable
    from fedmix_common.data.files.tables import Table

    name, lines = schema.columns[0].name, [line.strip() for line in _lines(file, data)]
    if key_of(name) in (key_of(cell.strip('"')) for cell in re.split(r"[\t;|,]", lines[0])):
        return None
    while len(lines) > 1 and not lines[-1]:
        lines.pop()
    rows = np.arange(1, len(lines) + 1)
    table = RawTable(str(file), [name], [pa.chunked_array([lines])], rows, data)
    return RawDataset(Table([table], set(), request), None, None)


def _lines(file: Path, data: Data) -> list[str]:
    try:
        text = file.read_text(data.encoding or "utf-8").removeprefix("\ufeff")
    except UnicodeError:
        raise undecodable(file, data) from None
    if "\0" in text:
        raise undecodable(file, data)
    if not text:
        raise InputError(f"{file} is empty.")
    return text.removesuffix("\n").split("\n")


def undecodable(file: Path, data: Data) -> InputError:
    return InputError(
        f"{file} is not {data.encoding or 'UTF-8'} text. Save it as UTF-8, or name its encoding: "
        "--set data.encoding=cp1252 for Excel's 'CSV' on Western Windows, or "
        "--set data.encoding=utf-16 for its 'Unicode Text'."
    )
