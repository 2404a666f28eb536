"""Reading a user's files, and following a refusal's advice."""

import shlex

import pytest

from fedmix_common.data.files import read_for_benchmark
from fedmix_common.errors import InputError
from fedmix_common.experiment import load_experiment, parse_settings


def experiment(seed=0, **data):
    """One that holds out next to nothing, so that small files are trained on whole."""
    return load_experiment(
        "demo", {"seed": seed, "data": {"source": "files", "holdout": 0.01, **data}}
    )


def read(path, **data):
    return read_for_benchmark(experiment(**data), path)


def labels(files):
    return [files.schema.classes[y] for y in files.records.y]


def owners(files):
    return [files.owners.names[index] for index in files.owners.of_row]


def advice(path, match, **data):
    """The keys on the `--set` line of the refusal."""
    with pytest.raises(InputError, match=match) as refusal:
        read(path, **data)
    words = shlex.split(str(refusal.value).partition("To go on, add:")[2])
    assert set(words[::2]) == {"--set"}
    return {key.removeprefix("data."): value for key, value in parse_settings(words[1::2]).items()}
