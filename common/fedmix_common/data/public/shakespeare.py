"""LEAF's Shakespeare. The cache holds the text once, and the windows are views of it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedmix_common.data.cache import cached_arrays, files_key, open_tensor
from fedmix_common.data.corpus import Corpus
from fedmix_common.data.leaf import Text, leaf_files, read_texts, read_users
from fedmix_common.data.public import parquet
from fedmix_common.data.public.catalogue import SHAKESPEARE
from fedmix_common.data.public.hub import download
from fedmix_common.data.public.store import TEST, TRAIN, UNUSED, open_corpus, save_corpus
from fedmix_common.data.schema import DataSchema
from fedmix_common.data.windows import SYMBOLS, WINDOW, Script
from fedmix_common.errors import InputError

_SCHEMA = DataSchema(kind="text", input_shape=(WINDOW,), classes=tuple(SYMBOLS))
_WINDOW_COLUMNS = ["character_id", "x", "y"]
_ROLE_COLUMNS = ["character_id", "text"]


def read_shakespeare(path: Path | None) -> Corpus:
    path = path or download(SHAKESPEARE)
    tables = _find_csv(path) or parquet.find(path)
    train, test = leaf_files(path)
    if not tables and not train:
        raise InputError(
            f"{path} holds no copy of shakespeare. Give its CSV or Parquet file or LEAF's JSON, "
            "or give no path, to download it."
        )

    def build(folder: Path) -> None:
        texts = _read_tables(tables) if tables else read_texts(read_users(path))
        if not any(len(text.train) for text in texts.values()):
            raise InputError(f"{path} has no role with more than {WINDOW} characters of text.")
        _save(folder, texts)

    folder = cached_arrays(f"shakespeare/{files_key(tables or train + test)}", build)
    return open_corpus(folder, _SCHEMA, open_tensor(folder / "x.npy")[:-1].unfold(0, WINDOW, 1))


def _find_csv(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() == ".csv" else []
    files = sorted(path.glob("[!.]*.csv"))
    if len(files) > 1:
        raise InputError(f"{path} holds several CSV files. Give just one of them.")
    return files


def _read_tables(files: list[Path]) -> dict[str, Text]:
    scripts: dict[str, Script] = {}
    for file in files:
        for role, *cells in _rows(file):
            if not (role := role.strip()):
                if any(cells):
                    raise InputError(f"{file} has text without a character_id: {cells[0]!r:.60}")
                continue
            if role not in scripts:
                scripts[role] = Script(f"Role {role} in {file}")
            (scripts[role].add_window if len(cells) == 2 else scripts[role].add_text)(*cells)
    assembled = {role: script.assemble() for role, script in scripts.items()}
    return {role: Text(tokens, starts, starts[:0]) for role, (tokens, starts) in assembled.items()}


def _rows(file: Path) -> Iterator[tuple[str, ...]]:
    if file.suffix.lower() == ".csv":
        batches = _csv_batches(file)
    else:
        batches = parquet.batches(file, _columns(parquet.column_names(file), file))
    for batch in batches:
        yield from zip(*(column.cast("string").to_pylist() for column in batch), strict=True)


def _csv_batches(file: Path) -> Iterator[Any]:
    import pyarrow
    from pyarrow import csv

    def skip_if_blank(row: Any) -> str:
        return "error" if row.text.strip() else "skip"

    try:
        with file.open(encoding="utf-8-sig") as stream:
            header = stream.readline(4096)
        separator = max(",;\t", key=header.count)
        names = header.replace('"', "").strip("\n").split(separator)
        columns = _columns(names, file)
        yield from csv.open_csv(
            file,
            csv.ReadOptions(use_threads=False, skip_rows=1, column_names=names),
            csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=skip_if_blank
            ),
            csv.ConvertOptions(
                include_columns=columns, column_types=dict.fromkeys(columns, pyarrow.string())
            ),
        )
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {file} as a CSV file in UTF-8: {error}") from None


def _columns(names: list[str], file: Path) -> list[str]:
    plain = [name.strip().lower() for name in names]
    for columns in (_WINDOW_COLUMNS, _ROLE_COLUMNS):
        if all(plain.count(name) == 1 for name in columns):
            return [names[plain.index(name)] for name in columns]
    raise InputError(
        f"{file} needs the columns character_id, x and y, or character_id and text, but it has "
        f"{names!r:.200}. A CSV file must name them on its first line."
    )


def _save(folder: Path, texts: dict[str, Text]) -> None:
    names = sorted(name for name, text in texts.items() if len(text.tokens))
    tokens = np.concatenate([texts[name].tokens for name in names])
    side = np.full(len(tokens), UNUSED, np.int8)  # a window that spans two roles is no record
    owner = np.empty(len(tokens), np.int32)
    starts, start = {}, 0
    for index, name in enumerate(names):
        text = texts[name]
        side[start + text.train], side[start + text.test] = TRAIN, TEST
        owner[start : start + len(text.tokens)] = index
        starts[name] = start
        start += len(text.tokens)
    in_order = np.concatenate(
        [starts[name] + texts[name].train for name in texts if name in starts]
    )
    positions = np.full(len(tokens) - WINDOW, -1)
    positions[in_order] = np.arange(len(in_order))
    y = tokens[WINDOW:].astype(np.int64)
    save_corpus(folder, names, positions, x=tokens, y=y, side=side[:-WINDOW], owner=owner[:-WINDOW])
