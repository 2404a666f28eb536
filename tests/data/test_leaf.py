import numpy as np
import pytest

from fedmix_common.data.leaf import read_leaf
from fedmix_common.data.windows import SYMBOLS
from fedmix_common.errors import InputError
from support.public_sets import prose, windows, write_leaf


def test_numbers_that_are_not_pixels_stay_as_they_are(tmp_path):
    write_leaf(tmp_path / "train/0.json", {"a": ([[0.5, -2], [1, 3]], ["cat", "dog"])})
    write_leaf(tmp_path / "train/1.json", {"empty": ([], [])})
    write_leaf(tmp_path / "test/0.json", {"b": ([[7, 8]], ["cat"])})
    leaf = read_leaf(tmp_path)
    assert (leaf.x.dtype, leaf.x.tolist()) == (np.float32, [[0.5, -2], [1, 3], [7, 8]])
    assert leaf.y.tolist() == ["cat", "dog", "cat"]
    assert (leaf.owners.tolist(), leaf.is_test.tolist()) == (["a", "a", "b"], [False, False, True])


def test_the_order_of_users_and_the_spelling_of_labels_do_not_matter(tmp_path):
    write_leaf(tmp_path / "all.json", {"b": ([[2], [3]], ["10", 10.0]), "a": ([[1]], [9])})
    leaf = read_leaf(tmp_path)
    assert (leaf.x.tolist(), leaf.y.tolist()) == ([[1], [2], [3]], [9, 10, 10])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_pixels_come_back_exactly(tmp_path, encoding):
    file = tmp_path / "images.json"
    write_leaf(file, {"a": ([(np.arange(256) / 255).round(3).tolist()], [3])})
    file.write_text(file.read_text(), encoding=encoding)
    leaf = read_leaf(file)
    assert (leaf.x.dtype, leaf.x.shape) == (np.uint8, (1, 1, 16, 16))
    assert leaf.x.ravel().tolist() == list(range(256))


def test_text_becomes_symbols_in_the_texts_order(tmp_path):
    x, y = windows(prose(100, 0))
    write_leaf(tmp_path / "text.json", {"a": (x[::-1], y[::-1])})
    leaf = read_leaf(tmp_path / "text.json")
    assert ["".join(SYMBOLS[token] for token in window) for window in leaf.x] == x
    assert [SYMBOLS[token] for token in leaf.y] == y


@pytest.mark.parametrize(
    ("user", "message"),
    [
        ('{"x": [[1, 2]], "y": [0', "not valid JSON"),
        ('{"x": [[1, 2]], "y": []}', "of the same length"),
        ('{"x": [[1, 2], [3]], "y": [0, 1]}', "equally long lists"),
        ('{"x": [[1, null]], "y": [0]}', "missing or infinite"),
        ('{"x": [[1, 2]], "y": [null]}', "not a number or a name"),
        ('{"x": [[1, 2]], "y": [NaN]}', "not a number or a name"),
        ('{"x": ["a tweet"], "y": [0]}', "must be 80 characters"),
        ('{"x": [], "y": []}', "holds no records"),
        ("[]", 'needs lists "x" and "y"'),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, user, message):
    (tmp_path / "bad.json").write_text(f'{{"user_data": {{"a": {user}}}}}')
    with pytest.raises(InputError, match=message):
        read_leaf(tmp_path / "bad.json")
