"""Small made-up copies of the public sets, in the layouts in which they are published."""

import io
import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.data.windows import SYMBOLS
from fedmix_common.experiment import Experiment


def load(source, path, *, seed=0, data=None, **partition):
    partition = {"kind": "iid", "clients": 2} | partition
    experiment = Experiment(seed=seed, data={"source": source, **(data or {})}, partition=partition)
    return load_benchmark(experiment, path)


def images(count, shape, classes=10, seed=0):
    x = np.random.default_rng(seed).integers(256, size=(count, *shape), dtype=np.uint8)
    return x, np.arange(count) % classes


def png(image):
    file = io.BytesIO()
    Image.fromarray(image.transpose(1, 2, 0).squeeze()).save(file, "PNG", compress_level=0)
    return file.getvalue()


def write_parquet(file, x, y, columns=("img", "label"), class_names=None, **more):
    cells = [{"bytes": cell if isinstance(cell, bytes) else png(cell), "path": None} for cell in x]
    table = pa.table({columns[0]: cells, columns[1]: y, **more})
    if class_names:
        about = {"info": {"features": {columns[1]: {"names": class_names}}}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(about)})
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, file)


def write_leaf(file, users):
    """`users` maps a name to (x, y). As in LEAF's own files, num_samples is wrong."""
    content = {
        "users": list(users),
        "num_samples": [len(y) + 79 for _, y in users.values()],
        "user_data": {name: {"x": x, "y": y} for name, (x, y) in users.items()},
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))


def prose(length, seed):
    return "".join(random.Random(seed).choices(SYMBOLS[1:], k=length))


def windows(text):
    return [text[start : start + 80] for start in range(len(text) - 80)], list(text[80:])


def contents(*subsets):
    """The records of the subsets, in a form that can be compared."""
    taken = [subset.take(slice(None)) for subset in subsets]
    pairs = (zip(part.x.numpy(), part.y.tolist(), strict=True) for part in taken)
    return sorted((x.tobytes(), y) for part in pairs for x, y in part)


def expected(x, y):
    return sorted((image.tobytes(), int(label)) for image, label in zip(x, y, strict=True))
