"""CPU seconds for one pass of a backbone: ours, and a plain loop over `transformers`.

    python benchmarks/backbone_pass.py facebook/dinov2-small trashnet/train --every 10

Both run on one thread, on every Nth record, and the times are scaled to all records.
"""

import argparse
import csv
import os
import tempfile
import time
from pathlib import Path

import torch
import transformers
from PIL import Image

from fedmix_common.data.files.encoding import encode
from fedmix_common.data.files.raw_dataset import Request
from fedmix_common.data.files.sources import read_dataset
from fedmix_common.data.schema import PIXEL_BOUNDS, Column, DataSchema
from fedmix_common.experiment import load_experiment
from fedmix_common.pretrained.features import Hardware
from fedmix_common.pretrained.forms import on_backbone
from fedmix_server.pretrained.finding import Backbones

BATCH = 32


@torch.inference_mode()
def plain_pass(name, records, are_photos):
    model = transformers.AutoModel.from_pretrained(name)
    kind = transformers.AutoImageProcessor if are_photos else transformers.AutoTokenizer
    prepare, started = kind.from_pretrained(name), time.process_time()
    for start in range(0, len(records), BATCH):
        some = records[start : start + BATCH]
        if are_photos:
            model(**prepare([Image.open(file) for file in some], return_tensors="pt"))
        else:
            model(**prepare(some, padding=True, truncation=True, return_tensors="pt"))
    return time.process_time() - started


def our_pass(name, records, are_photos, folder):
    experiment = load_experiment("demo", {"data.source": "sites", "model.name": f"hf:{name}"})
    backbone = Backbones(experiment)("images" if are_photos else "text")
    if are_photos:
        schema = DataSchema(kind="image", input_shape=(3, 1, 1), classes=(), bounds=PIXEL_BOUNDS)
        (path := folder / "photos").mkdir()
        for number, file in enumerate(records):
            (path / f"{number}{file.suffix}").symlink_to(file.resolve())
    else:
        columns = (Column(name="text", categories=(), text=0),)
        schema = DataSchema(kind="array", input_shape=(0,), classes=(), columns=columns)
        with (path := folder / "texts.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["text", "n"], *([text, 0] for text in records)])
    started = time.process_time()
    inputs = read_dataset(path, Request(experiment.data, labelled=False)).inputs
    encode(inputs, on_backbone(schema, backbone, tuned=False), Hardware(threads=1))
    return time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path, help="class folders, or a CSV with the text first")
    parser.add_argument("--every", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if are_photos := args.data.is_dir():
        records = sorted(args.data.glob("*/*"))
    else:
        with args.data.open(encoding="utf-8", newline="") as file:
            records = [row[0] for row in csv.reader(file)][1:]
    some = records[:: args.every]
    with tempfile.TemporaryDirectory() as folder:
        plain = plain_pass(args.model, some, are_photos)
        os.environ["XDG_CACHE_HOME"] = folder
        ours = our_pass(args.model, some, are_photos, Path(folder))
    scale = len(records) / len(some)
    print(f"{len(records):,} records: plain {plain * scale:.0f} s, ours {ours * scale:.0f} s")


if __name__ == "__main__":
    main()
