"""Folders of images as people lay them out, scans of 16 bits, and arrays that are no images."""

import struct
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.site import Site
from fedmix_common.data.files import read_labelled, read_unlabelled
from fedmix_common.errors import InputError
from fedmix_common.experiment import load_experiment
from support.own_files import advice, experiment, labels, read
from support.statistics import summed_schema

RAMP = np.arange(24, dtype=np.uint16).reshape(4, 6)


def save(root, *names, values=None, **options):
    """Without `values`, each image is filled with its position among `names`."""
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.full((4, 6), number, np.uint8) if values is None else values
        Image.fromarray(pixels).save(root / name, **options)


def firsts(records):
    return records.x.flatten(1)[:, 0].tolist()


@pytest.mark.parametrize("parts", [("seg_train", "seg_test"), ("train", "dev")])
def test_parts_by_other_names_are_no_classes(tmp_path, parts):
    save(tmp_path, *(f"{part}/{name}/1.png" for part in parts for name in "ab"))
    files = read(tmp_path)
    assert (labels(files), firsts(files.records), firsts(files.test.records)) == (
        ["a", "b"],
        [0, 1],
        [2, 3],
    )


def test_classes_may_sound_like_parts_or_be_sorted_by_year(tmp_path):
    save(tmp_path / "one", "blood_test/1.png", "freight_train/1.png", "dev/1.png")
    assert labels(read(tmp_path / "one")) == ["blood_test", "dev", "freight_train"]
    save(tmp_path / "two", *(f"{name}/{year}/1.png" for name in "ab" for year in (2023, 2024)))
    assert labels(read(tmp_path / "two")) == ["a", "a", "b", "b"]


def test_top_folders_with_the_same_subfolders_need_a_key(tmp_path):
    save(tmp_path, *(f"{top}/{name}/1.png" for top in ("north", "south") for name in "ab"))
    assert labels(read(tmp_path, **advice(tmp_path, "same subfolders"))) == ["a", "b", "a", "b"]
    assert read(tmp_path, class_level=1).schema.classes == ("north", "south")


@pytest.mark.parametrize("spelling", ["images/{}.png", ".\\images\\{}.png", "{}.png", "{}"])
def test_a_table_labels_the_images_that_it_names(tmp_path, spelling, caplog):
    save(tmp_path, "images/p.png", "images/q.png", "images/r.png")
    rows = [f"{spelling.format(name)},{label}\n" for name, label in ("rb", "pa", "qb")]
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(rows))
    files = read(tmp_path)
    assert (firsts(files.records), labels(files)) == ([0, 1, 2], ["a", "b", "b"])
    assert "Skipping" not in caplog.text
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(rows[:2]))
    with pytest.raises(InputError, match=r"q\.png, have no row"):
        read(tmp_path)
    (tmp_path / "labels.csv").write_text("file,label\n" + "".join(rows) + rows[0][:-2] + "a\n")
    with pytest.raises(InputError, match=r"r\.png several labels"):
        read(tmp_path)


def test_each_part_may_have_its_own_table(tmp_path):
    save(tmp_path, "train/1.png", "train/2.png", "test/1.png")
    (tmp_path / "train/metadata.csv").write_text("file_name,label\n1.png,a\n2.png,b\n")
    (tmp_path / "test/metadata.csv").write_text("file_name,label\n1.png,b\n")
    files = read(tmp_path)
    assert (labels(files), files.test.records.y.tolist()) == (["a", "b"], [1])


def test_a_table_that_disagrees_with_the_folders_needs_a_key(tmp_path):
    save(tmp_path, "part_1/p.png", "part_1/q.png", "part_2/r.png")
    (tmp_path / "metadata.csv").write_text("image_id,dx\np,a\nq,b\nr,a\n")
    assert labels(read(tmp_path, **advice(tmp_path, "names the images"))) == ["a", "b", "a"]
    assert read(tmp_path, class_level=1).schema.classes == ("part_1", "part_2")
    (tmp_path / "metadata.csv").write_text("image_id,dx\np,0\nq,0\nr,1\n")
    assert read(tmp_path).schema.classes == ("part_1", "part_2")


def test_folders_that_spell_one_number_do_not_merge(tmp_path):
    save(tmp_path, "038/1.png", "38/1.png")
    assert labels(read(tmp_path, **advice(tmp_path, "'038', '38'"))) == ["038", "38"]


@pytest.mark.parametrize(("step", "floor"), [(1, 0), (40, 0), (170, 0), (40, 32768)])
def test_the_levels_of_16_bit_images_survive(tmp_path, step, floor):
    save(tmp_path, "a/1.png", "b/1.tif", values=RAMP * step + floor)
    files = read(tmp_path)
    np.testing.assert_allclose(files.records.x[:, 0] * 257, [RAMP * step + floor] * 2, rtol=1e-6)
    assert files.schema.standardise(files.records.x).std(correction=0) == pytest.approx(1, 1e-3)


def test_sites_and_predictions_share_one_scale(tmp_path):
    run = load_experiment("demo", {"data.source": "sites"})
    sites = {}
    for name, step in {"dim": 10, "bright": 20}.items():
        save(
            tmp_path / name, *(f"{c}/{n}.png" for c in "ab" for n in range(10)), values=RAMP * step
        )
        sites[name] = Site(tmp_path / name, SitePolicy(), run)
    schema = summed_schema(sites, run)
    for name, step in {"dim": 10, "bright": 20}.items():
        sites[name].prepare(schema)
        predicted = read_unlabelled(tmp_path / name / "a/0.png", run.data, schema)[1]
        for subset in (sites[name].train, predicted):
            np.testing.assert_allclose(subset.records.x[0, 0] * 257, RAMP * step, rtol=1e-6)
    save(tmp_path / "photos", *(f"{c}/{n}.png" for c in "ab" for n in range(10)))
    with pytest.raises(InputError, match=r"data\.bit_depth"):
        read_labelled(tmp_path / "photos", run, schema)
    photos = Site(tmp_path / "photos", SitePolicy(), run)
    with pytest.raises(InputError, match=r"'photos' use far more"):
        summed_schema({"dim": sites["dim"], "photos": photos}, run)


def test_a_bit_depth_puts_16_bit_images_on_the_scale_of_8_bit_ones(tmp_path):
    save(tmp_path, "a/1.png", values=RAMP * 160)
    save(tmp_path, "b/1.png", values=(RAMP * 10).astype(np.uint8))
    with pytest.raises(InputError, match=r"data\.bit_depth"):
        read(tmp_path)
    files = read(tmp_path, bit_depth=12)
    np.testing.assert_array_equal(files.records.x[:, 0], [RAMP * 10] * 2)
    with pytest.raises(InputError, match="past the 10 bits"):
        read(tmp_path, bit_depth=10)
    with pytest.raises(InputError, match="black on the run's scale"):
        read_unlabelled(tmp_path / "a", experiment().data, files.schema)


def png(width, height, depth, colour, rows):
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (png(1, 1, 16, 2, b"\0" + b"\x01\x80" * 3), "16-bit colour"),
        (png(9000, 9000, 1, 0, b""), "9000 x 9000 pixels; the limit"),
    ],
    ids=["dim colour", "huge"],
)
def test_an_image_that_cannot_be_read_right_is_refused(tmp_path, content, message):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.png").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png"])
def test_a_stack_of_pages_is_refused(tmp_path, suffix):
    more = [Image.new("L", (6, 4), 200)]
    save(tmp_path, f"a/1.{suffix}", f"b/1.{suffix}", save_all=True, append_images=more)
    with pytest.raises(InputError, match="several pages"):
        read(tmp_path)


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_turned_tiff_with_a_thumbnail_is_upright(tmp_path, compression):
    upright = RAMP.astype(np.uint8)
    options = {"tiffinfo": {0x0112: 6}, "compression": compression}
    save(tmp_path, "a/1.tif", values=np.rot90(upright), **options)
    more = [Image.new("L", (2, 2))]
    save(tmp_path, "b/1.tif", values=upright, save_all=True, append_images=more)
    np.testing.assert_array_equal(read(tmp_path).records.x[:, 0], [upright] * 2)


@pytest.mark.parametrize(("layout", "shape"), [("signals", (3, 8)), ("volumes", (3, 2, 4, 3))])
def test_each_channel_of_a_signal_or_volume_has_its_own_scale(tmp_path, layout, shape):
    x = np.stack([np.full(shape, sign).T * [1, 10, 100] for sign in (-1.0, 1.0)], -1).T
    np.savez(tmp_path / "set.npz", x=x, y=[0, 1])
    files = read(tmp_path / "set.npz", layout=layout)
    assert (files.schema.input_shape, files.schema.std) == (shape, (1, 10, 100))
    assert files.schema.kind == "array"


def test_arrays_of_three_axes_say_how_they_were_read(tmp_path, caplog):
    np.savez(tmp_path / "set.npz", x=np.ones((2, 4, 5, 3)), y=[0, 1])
    assert read(tmp_path / "set.npz", layout="volumes").schema.input_shape == (1, 4, 5, 3)
    with pytest.raises(InputError, match=r"signals are \(records, channels, time\)"):
        read(tmp_path / "set.npz", layout="signals")
    np.savez(tmp_path / "set.npz", x=np.ones((2, 4, 32)), y=[0, 1])
    assert read(tmp_path / "set.npz").schema.input_shape == (1, 4, 32)
    assert "data.layout=signals" in caplog.text


def test_too_many_records_are_refused_by_the_header_alone(tmp_path):
    header = {"descr": "|u1", "fortran_order": False, "shape": (150_000_000,)}
    with zipfile.ZipFile(tmp_path / "set.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as member:
                np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(InputError, match="150,000,000 records; the limit"):
        read(tmp_path / "set.npz")
