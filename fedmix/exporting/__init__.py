"""A run's model as one ONNX file with its preprocessing inside, or as a folder."""

import json
from pathlib import Path

from fedmix.exporting.checking import check
from fedmix.exporting.folder import write_folder
from fedmix.exporting.network import Network, to_onnx
from fedmix.exporting.tables import add_columns
from fedmix.inference import _whole
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError
from fedmix_common.models import ModelFactory
from fedmix_common.models.whole import WholeModel
from fedmix_common.pretrained.tokens import tokenizer_of
from fedmix_common.storage import write_atomically
from fedmix_server.storage.run_folder import RunFolder


def export(
    run_dir: Path | str,
    file: Path | str,
    model: str | ModelFactory | None = None,
    *,
    client: str | None = None,
) -> None:
    """Write the run's model as ONNX. Nothing is written unless it answers as the model does.

    A name with no suffix gives a pretrained model as a folder that `transformers` loads.
    """
    folder, file = RunFolder(run_dir), Path(file)
    is_onnx = file.suffix.lower() == ".onnx"
    if not is_onnx and (file.suffix or not folder.schema().backbone):
        raise InputError(
            f"{file} must end in .onnx. Only a pretrained model is also written as a folder, "
            "whose name has no suffix."
        )
    place = file.parent.resolve() / file.name
    if place.exists() and place.is_relative_to(folder.path.resolve()):
        raise InputError(
            f"{file} exists, and nothing in a run folder is overwritten. Choose another name."
        )
    module, schema = _whole(folder, model, client)
    if isinstance(module, WholeModel) and not is_onnx:
        write_folder(module, schema, file)
        return
    network = Network(module, schema)
    exported = to_onnx(network)
    if schema.columns:
        add_columns(exported.graph, schema, folder.experiment().data)
    for key, value in _metadata(folder, schema).items():
        exported.metadata_props.add(key=key, value=json.dumps(value))
    content = exported.SerializeToString()
    check(content, network)
    write_atomically(file, content)


def _metadata(folder: RunFolder, schema: DataSchema) -> dict[str, object]:
    facts: dict[str, object] = {"classes": schema.classes} if schema.classes else {}
    if schema.columns:
        facts["label"] = schema.label
        facts["input_columns"] = [each.name for each in schema.columns if each.categories is None]
        facts["category_columns"] = [
            each.name for each in schema.columns if each.categories is not None and not each.is_text
        ]
    if backbone := schema.backbone:
        facts["backbone"] = backbone.model_dump(include={"name", "revision"})
        if texts := [each.name for each in schema.columns if each.is_text]:
            facts |= {
                "text_columns": texts,
                "tokenizer": json.loads(tokenizer_of(backbone).to_str()),
            }
        else:
            facts |= backbone.model_dump(include={"crop", "resample"})
    if folder.metrics.count() and (delivered := folder.delivered_metrics()).threshold:
        facts |= {"threshold": delivered.threshold, "positive": delivered.positive}
    return facts
