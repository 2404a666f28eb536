"""LEAF's JSON: `{"user_data": {user: {"x": [...], "y": [...]}}}`, alone or in train/ and test/.

`num_samples` is never read, because LEAF's own scripts get it wrong.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from fedmix_common.data.corpus import Decoded
from fedmix_common.data.windows import WINDOW, Script
from fedmix_common.errors import InputError


@dataclass(frozen=True)
class LeafUser:
    name: str
    x: list[Any]
    y: list[Any]
    is_test: bool
    where: str  # for messages


@dataclass(frozen=True)
class Text:
    """One user's tokens, and where the training and the test windows start."""

    tokens: np.ndarray
    train: np.ndarray
    test: np.ndarray


def leaf_files(path: Path) -> tuple[list[Path], list[Path]]:
    """The training files and the test files. Both are empty if `path` is not LEAF JSON."""
    if path.is_file():
        return [path] if path.suffix.lower() == ".json" else [], []
    for root in (path, path / "data"):
        if train := _json_files(root / "train"):
            return train, _json_files(root / "test")
    return _json_files(path), []


def read_users(path: Path) -> Iterator[LeafUser]:
    """Users one at a time, training files first. A user may come more than once."""
    train, test = leaf_files(path)
    found = False
    for file in train + test:
        for name, data in sorted(_user_data(file).items()):
            where = f"User {name} in {file}"
            x, y = (data.get(key) if isinstance(data, dict) else None for key in "xy")
            if not (isinstance(x, list) and isinstance(y, list) and len(x) == len(y)):
                raise InputError(f'{where} needs lists "x" and "y" of the same length.')
            if x:
                found = True
                yield LeafUser(name, x, y, file in test, where)
    if not found:
        raise InputError(f"{path} holds no records in LEAF's JSON layout.")


def read_texts(users: Iterator[LeafUser]) -> dict[str, Text]:
    """Each user's text. LEAF shuffles one user before it splits, so that one is split anew."""
    scripts: dict[str, Script] = {}
    training_windows = Counter[str]()
    for user in users:
        script = scripts.setdefault(user.name, Script(user.where))
        for window, symbol in zip(user.x, user.y, strict=True):
            script.add_window(window, symbol)
        training_windows[user.name] += 0 if user.is_test else len(user.y)
    texts = {}
    for name, script in scripts.items():
        tokens, starts = script.assemble()
        train = starts[: training_windows[name]]
        test = starts[starts >= train[-1] + WINDOW] if len(train) else starts
        texts[name] = Text(tokens, train, test)
    return texts


def read_leaf(path: Path) -> Decoded:
    """All records. Text comes in its own order, with a gap between training and test windows."""
    users = read_users(path)
    first = next(users)
    users = chain([first], users)
    return _text_records(users) if isinstance(first.x[0], str) else _number_records(users)


def _json_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*.json"))


def _user_data(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from None
    users = content.get("user_data") if isinstance(content, dict) else None
    if not isinstance(users, dict):
        raise InputError(f'{file} is not LEAF JSON: it has no "user_data" object.')
    return users


def _text_records(users: Iterator[LeafUser]) -> Decoded:
    windows, owners, is_test = [], [], []
    for name, text in read_texts(users).items():
        view = np.lib.stride_tricks.sliding_window_view(text.tokens, WINDOW + 1)
        windows += [view[text.train], view[text.test]]
        owners += [name] * (len(text.train) + len(text.test))
        is_test += [False] * len(text.train) + [True] * len(text.test)
    both = np.concatenate(windows)
    x, y = both[:, :WINDOW], both[:, WINDOW].astype(np.int64)
    return Decoded(x, y, np.array(is_test), np.array(owners, object))


def _number_records(users: Iterator[LeafUser]) -> Decoded:
    inputs: list[np.ndarray] = []
    labels: list[float | str] = []
    owners, is_test = [], []
    for user in users:
        inputs.append(_numbers(user))
        if inputs[-1].shape[1:] != inputs[0].shape[1:]:
            raise InputError(f"{user.where} has inputs of another size than the first user's.")
        if not all(map(_is_label, user.y)):
            raise InputError(f'{user.where} has a label in "y" that is not a number or a name.')
        labels += map(_whole_if_it_is, user.y)
        owners += [user.name] * len(user.y)
        is_test += [user.is_test] * len(user.y)
    rest = np.array(labels), np.array(is_test), np.array(owners, object)
    if all(part.dtype == np.uint8 for part in inputs):
        side = math.isqrt(inputs[0].shape[1])
        return Decoded(np.concatenate(inputs).reshape(-1, 1, side, side), *rest)
    floats = [part / np.float32(255) if part.dtype == np.uint8 else part for part in inputs]
    return Decoded(np.concatenate(floats), *rest)


def _is_label(value: object) -> bool:
    return isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value))


def _whole_if_it_is(label: float | str) -> float | str:
    """3, 3.0 and "3" are one class."""
    whole = re.fullmatch(r"(0|-?[1-9][0-9]{0,17})(\.0)?", str(label))
    return int(whole[1]) if whole else label


def _numbers(user: LeafUser) -> np.ndarray:
    """The inputs as float32, or as bytes if they are square images with pixels in [0, 1]."""
    try:
        x = np.array(user.x, np.float32)
    except (ValueError, TypeError, OverflowError):
        raise InputError(f'{user.where} needs equally long lists of numbers in "x".') from None
    if x.ndim < 2 or not x.size or not np.isfinite(x).all():
        raise InputError(f'{user.where} has a missing or infinite value in "x".')
    side = math.isqrt(x.shape[1])
    if x.ndim == 2 and side >= 8 and side**2 == x.shape[1] and x.min() >= 0 and x.max() <= 1:
        pixels = np.rint(x * 255)
        if np.abs(pixels - x * 255).max() < 0.15:  # allows for files saved with three decimals
            return pixels.astype(np.uint8)
    return x
