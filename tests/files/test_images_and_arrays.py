import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset

from fedmix_common.data.files import read_for_benchmark, read_labelled, save_dataset
from fedmix_common.errors import InputError
from fedmix_common.experiment import load_experiment
from support.own_files import experiment, owners

PIXELS = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def test_every_mode_and_orientation_gives_the_same_pixels(tmp_path):
    plain = Image.fromarray(PIXELS)
    exif = Image.Exif()
    exif[0x0112] = 6
    see_through = Image.fromarray(np.dstack([np.zeros_like(PIXELS), 255 - PIXELS]))
    save(plain, tmp_path / "a/plain.png")
    save(plain.convert("RGB"), tmp_path / "a/more/rgb.BMP")
    save(plain.convert("P"), tmp_path / "a/palette.png")
    save(plain.rotate(90, expand=True), tmp_path / "b/turned.png", exif=exif)
    save(Image.fromarray(PIXELS.astype(np.uint16) * 257), tmp_path / "b/deep.png")
    save(see_through, tmp_path / "b/ink.png")
    for stray in (".DS_Store", "a/._plain.png", "b/Thumbs.db", "notes.csv"):
        (tmp_path / stray).write_bytes(b"junk")
    files = read_for_benchmark(experiment(), tmp_path)
    assert files.records.y.tolist() == [0, 0, 0, 1, 1, 1]
    np.testing.assert_array_equal(files.records.x, np.broadcast_to(PIXELS, (6, 3, 4, 6)))
    np.testing.assert_allclose(files.schema.mean, [PIXELS.mean()] * 3)
    np.testing.assert_allclose(files.schema.std, [PIXELS.std()] * 3)


def test_photos_become_small_squares_and_keep_their_parts(tmp_path):
    for name, size in {"train/a": (300, 200), "train/b": (90, 400), "test/b": (80, 80)}.items():
        save(Image.new("RGB", size, "red"), tmp_path / name / "photo.jpg")
    files = read_for_benchmark(load_experiment(experiment(), {"model.name": "cnn"}), tmp_path)
    assert (files.records.x.shape, files.test.records.y.tolist()) == ((2, 3, 64, 64), [1])
    assert read_for_benchmark(experiment(image_size=20), tmp_path).schema.input_shape == (3, 20, 20)
    assert len(read_labelled(tmp_path, experiment(), files.schema)) == 1


def test_a_broken_or_misplaced_image_is_named(tmp_path):
    for name in ("a/1.png", "b/2.png", "3.png"):
        save(Image.fromarray(PIXELS), tmp_path / name)
    with pytest.raises(InputError, match=r"3\.png is in no class's folder"):
        read_for_benchmark(experiment(), tmp_path)
    (tmp_path / "b/3.png").write_bytes((tmp_path / "3.png").read_bytes()[:50])
    (tmp_path / "3.png").unlink()
    with pytest.raises(InputError, match=r"b/3\.png"):
        read_for_benchmark(experiment(), tmp_path)


def test_a_folder_above_the_classes_is_not_taken_for_a_class(tmp_path):
    for name in ("car", "train"):
        save(Image.fromarray(PIXELS), tmp_path / "unpacked" / name / "1.png")
    with pytest.raises(InputError, match="subfolders of 'unpacked'"):
        read_for_benchmark(experiment(), tmp_path)
    assert read_for_benchmark(experiment(), tmp_path / "unpacked").schema.classes == (
        "car",
        "train",
    )


def test_images_in_parquet_take_their_names_from_its_metadata(tmp_path):
    content = io.BytesIO()
    Image.fromarray(PIXELS).save(content, "PNG")
    features = {"info": {"features": {"animal": {"names": ["dog", "cat"]}}}}
    table = pa.table({"img": [{"bytes": content.getvalue(), "path": None}] * 2, "animal": [0, 1]})
    path = tmp_path / "pets.parquet"
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), path)
    files = read_for_benchmark(experiment(), path)
    assert [files.schema.classes[y] for y in files.records.y] == ["dog", "cat"]
    np.testing.assert_array_equal(files.records.x[1, 0], PIXELS)


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("y", [[10, 2], [10.0, 2.0], [[10], [2]], ["10", "2"], [[0, 1], [1, 0]]])
def test_an_npz_in_any_usual_layout(tmp_path, write, y):
    x = np.arange(2 * 4 * 5 * 3).reshape(2, 4, 5, 3)
    write(tmp_path / "set.npz", y=y, X=np.asfortranarray(x.astype(">f8")))
    files = read_for_benchmark(experiment(), tmp_path / "set.npz")
    np.testing.assert_array_equal(files.records.x, x.transpose(0, 3, 1, 2))
    assert files.records.y.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": [[1.0], [np.nan]], "y": [0, 1]}, r"x\[1\] holds NaN"),
        ({"x": [[1], [2]], "y": [0, 0.5]}, "label 1 is 0.5"),
        ({"x": [[1], [2]], "y": [0, 1, 1]}, "2 inputs"),
        ({"x": [[1], [2]], "y": [0, 2], "classes": ["a", "b"]}, "no index"),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "Python objects"),
        ({"images": [[1]], "y": [0]}, "holds 'images', 'y'"),
    ],
)
def test_a_bad_npz_is_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_for_benchmark(experiment(), tmp_path / "set.npz")


def test_the_split_follows_the_seed_and_the_digest_follows_the_content(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(40.0), y=np.arange(40) % 2)
    shutil.copy(tmp_path / "a.npz", tmp_path / "copy.npz")
    np.savez(tmp_path / "relabelled.npz", x=np.arange(40.0), y=np.arange(40) // 20)
    first, copy, relabelled, reseeded = (
        read_for_benchmark(experiment(seed, holdout=0.25), tmp_path / f"{name}.npz")
        for name, seed in [("a", 0), ("copy", 0), ("relabelled", 0), ("a", 1)]
    )
    assert first.test.records.y.bincount().tolist() == [5, 5]
    assert sorted(torch.cat([first.records.x, first.test.records.x]).flatten().tolist()) == [
        *range(40)
    ]
    assert first.digest == copy.digest != relabelled.digest
    assert (
        first.test.records.x.tolist()
        == copy.test.records.x.tolist()
        != reseeded.test.records.x.tolist()
    )


def test_leaf_users_are_owners(tmp_path):
    users = {"ann": {"x": [[1.5, 2]], "y": [3]}, "bo": {"x": [[0, 1]], "y": [7]}}
    (tmp_path / "all.json").write_text(json.dumps({"user_data": users}))
    files = read_for_benchmark(experiment(), tmp_path / "all.json")
    assert (owners(files), files.schema.classes) == (["ann", "bo"], ("3", "7"))
    assert files.records.x.tolist() == [[1.5, 2], [0, 1]]


class Photos(Dataset):
    classes = ("zebra", "ant")

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return Image.new("L", (4 + index, 4), 50 * index), index % 2


class Stream(IterableDataset):
    def __iter__(self):
        return ((np.full(2, index), name) for index, name in enumerate(["zebra", "ant"]))


@pytest.mark.parametrize(
    ("dataset", "firsts", "labels"),
    [
        (Subset(Photos(), [2, 1]), [100, 50], ["zebra", "ant"]),
        (Stream(), [0, 1], ["zebra", "ant"]),
        (
            TensorDataset(torch.eye(2, dtype=torch.bfloat16), torch.tensor([4, 1])),
            [1, 0],
            ["4", "1"],
        ),
    ],
)
def test_any_dataset_can_be_saved_and_read(tmp_path, dataset, firsts, labels):
    files = read_for_benchmark(experiment(), save_dataset(dataset, tmp_path))
    assert files.records.x.flatten(1)[:, 0].tolist() == firsts
    assert [files.schema.classes[y] for y in files.records.y] == labels
    direct = read_labelled(dataset, experiment(), files.schema).take(slice(None))
    assert torch.equal(direct.x, files.records.x) and torch.equal(direct.y, files.records.y)


def test_a_dataset_with_random_transforms_is_refused(tmp_path):
    class Jittered(Photos):
        def __getitem__(self, index):
            return torch.rand(3), 0

    with pytest.raises(InputError, match="random transforms"):
        save_dataset(Jittered(), tmp_path)
