"""`fedmix export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from fedmix.cli import options
from fedmix.cli.console import show_log
from fedmix.cli.data_commands import Client


def export(
    run_dir: options.RunDir,
    file: Annotated[
        Path, Argument(metavar="FILE.onnx", help="The file, or for a pretrained model a folder.")
    ],
    model: options.Model = None,
    client: Client = None,
) -> None:
    """Write a run's model as one ONNX file that takes raw inputs."""
    from fedmix import exporting

    show_log()
    exporting.export(run_dir, file, model, client=client)
    if file.is_dir():
        print(f"Wrote {file}, which transformers loads. Its README.md shows how.")
    else:
        print(f"Wrote {file}. On random inputs, onnxruntime gives the model's answers.")
