"""Arguments and options that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from fedmix_common.experiment import Experiment

ExperimentArgument = Annotated[
    str, Argument(metavar="[EXPERIMENT]", help="A preset's name or a TOML file.")
]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a key. Repeatable.")
]
Reading = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="How the file was saved, as data.encoding=cp1252."),
]
Out = Annotated[
    Path | None,
    Option(metavar="DIR", help="The run folder; a run in it resumes.", show_default="runs/NAME"),
]
RunDir = Annotated[Path, Argument(metavar="DIR", help="A run folder.")]
Monitor = Annotated[
    str | None,
    Option(metavar="PORT", help="Serve a live page and Prometheus metrics. Also takes HOST:PORT."),
]
TensorBoard = Annotated[bool, Option("--tensorboard", help="Write TensorBoard events.")]
SecretsFolder = Annotated[
    Path | None,
    Option(metavar="DIR", help="Keys and invites.", show_default="in your state directory"),
]
Server = Annotated[
    str | None, Option(metavar="HOST:PORT", help="Dial this, not the invite's address.")
]
Device = Annotated[str, Option(metavar="D", help="auto, cpu, cuda or cuda:N.")]
Model = Annotated[
    str | None, Option(metavar="SPEC", help="The run's custom model, as FILE.py:make.")
]
SiteData = Annotated[Path | None, Option(metavar="PATH", help="This site's own records.")]


def experiment_from(source: str, settings: list[str] | None) -> "Experiment":
    from fedmix_common.experiment import load_experiment

    return load_experiment(source, keys_from(settings))


def keys_from(settings: list[str] | None) -> dict[str, Any]:
    from fedmix_common.experiment import parse_settings

    return parse_settings(settings or ())
