"""Experiments from presets, TOML files and `--set` overrides, and back to TOML."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from fedmix_common.errors import InputError
from fedmix_common.experiment.indices import pack_file
from fedmix_common.experiment.schema import (
    KEYS,
    OPTIONS,
    TABLES,
    Experiment,
    Origin,
    conditions_on,
    spread_options,
)

PATH_KEYS = ("data.path", "model.weights", "partition.file")
_PRESETS = Path(__file__).parent / "presets"


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def load_experiment(
    source: Experiment | str | Path = "demo", settings: Mapping[str, Any] | None = None
) -> Experiment:
    """Load a preset or a TOML file, then apply `settings`, whose keys are dotted names."""
    if isinstance(source, Experiment):
        inherited, origin = source.given(), source._origin
    else:
        inherited = _read(source)
        origin = Origin(str(source), frozenset(inherited)) if source in preset_names() else Origin()
    settings = anchor_paths(flatten(settings or {}), Path.cwd())
    inherited = anchor_paths(inherited, Path.cwd())
    outdated = {"partition.kind", "partition.clients"} if "partition.file" in settings else set()
    merged = {key: value for key, value in inherited.items() if key not in outdated} | settings
    outdated |= {key for key in inherited if _applies(key, inherited) and not _applies(key, merged)}
    if origin.preset == "demo" and merged.get("data.source") in ("files", "sites"):
        outdated |= origin.keys  # they suit the digits, and come with any command without a file
    if merged.get("train.optimiser") == "adamw" or merged.get("model.tune", "head") != "head":
        outdated |= origin.keys & {"train.lr"}  # a preset's rate is SGD's
    if merged.get("privacy.epsilon") is not None:  # and none of a preset's training suits DP-SGD
        outdated |= {key for key in origin.keys if key.startswith("train.")}
    kept = {key: value for key, value in inherited.items() if key not in outdated}
    experiment = from_keys(_with_indices(kept | settings))
    experiment._origin = Origin(origin.preset, origin.keys.difference(outdated, settings))
    return experiment


def parse_settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Read `KEY=VALUE` pairs. A value is TOML, but text needs no quotes."""
    settings = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as rounds=10, not {assignment!r}.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        takes_text = key in KEYS and KEYS[key].annotation in (str, str | None)
        settings[key] = text if takes_text and not isinstance(value, str) else value
    return settings


def from_keys(values: Mapping[str, Any]) -> Experiment:
    """Validate values that are keyed by dotted names."""
    for key in values:
        if key not in KEYS and not key.startswith(f"{OPTIONS}."):
            raise InputError(f"Unknown key {key}.{_suggestion(key, KEYS)}")
    try:
        return Experiment.model_validate(_nest(values))
    except ValidationError as error:
        raise InputError(f"The experiment is not valid:\n{_explain(error)}") from None


def to_toml(experiment: Experiment) -> str:
    return tomli_w.dumps(_nest(experiment.resolved(whole=True)))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def flatten(tables: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in tables.items():
        if name in TABLES and isinstance(value, Mapping):
            values |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            values[name] = value
    return spread_options(values)


def anchor_paths(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Make the paths among `values` absolute, so that they mean the same from any folder."""

    def absolute(path: str | Path) -> str:
        return str((folder / Path(path).expanduser()).resolve())

    anchored = dict(values)
    for key in PATH_KEYS:
        if isinstance(values.get(key), str | Path):
            anchored[key] = absolute(values[key])
    for key in ("model.name", "method.name"):
        file, _, name = str(values.get(key, "")).rpartition(":")
        if file.endswith(".py"):
            anchored[key] = f"{absolute(file)}:{name}"
    kind, _, source = str(values.get("model.name", "")).partition(":")
    if (
        kind == "hf"
        and source
        and (source[0] in "./~" or (folder / source / "config.json").exists())
    ):
        anchored["model.name"] = f"hf:{absolute(source)}"
    return anchored


def _read(source: str | Path) -> dict[str, Any]:
    path = _PRESETS / f"{source}.toml" if source in preset_names() else Path(source)
    if not path.exists():
        raise InputError(
            f"{source} is neither a file nor a preset ({', '.join(preset_names())})."
            + _suggestion(str(source), preset_names())
        )
    if not (values := flatten(read_toml(path))):
        raise InputError(f"{path} is empty. It needs at least one key, such as rounds = 50.")
    return anchor_paths(values, path.parent)


def _with_indices(values: dict[str, Any]) -> dict[str, Any]:
    """Put a partition file's content in the place of its path."""
    file = values.get("partition.file")
    if not isinstance(file, str) or not _applies("partition.file", values):
        return values  # validation says what is wrong
    del values["partition.file"]
    values["partition.indices"], clients = pack_file(Path(file))
    return {"partition.clients": clients} | values


def _applies(key: str, values: Mapping[str, Any]) -> bool:
    if values.get("partition.file") or values.get("partition.indices"):
        values = {"partition.kind": "file", **values}
    elif values.get("data.group"):
        values = {"partition.kind": "natural", **values}
    return all(
        mark.allows(values.get(mark.key, KEYS[mark.key].default)) and _applies(mark.key, values)
        for mark in conditions_on(key)
    )


def _nest(values: Mapping[str, Any]) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for key, value in values.items():
        *parents, name = key.split(".", 2)
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
        table[name] = value
    return tables


def _suggestion(word: str, choices: Iterable[str]) -> str:
    same_name = [choice for choice in choices if choice.endswith("." + word.rpartition(".")[2])]
    close = same_name or difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def _explain(error: ValidationError) -> str:
    lines = []
    for problem in error.errors():
        key = ".".join(str(part) for part in problem["loc"][:2])
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "string_pattern_mismatch":
            message = f"Use {KEYS[key].description}"
        lines.append(
            f"  {key} = {problem['input']!r}: {message}" if key in KEYS else f"  {message}"
        )
    return "\n".join(lines)
