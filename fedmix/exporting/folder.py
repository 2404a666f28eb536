"""A pretrained model, as the run left it, in a folder that `transformers` loads."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from safetensors.torch import save_file
from torch import nn

from fedmix_common.data.backbone import Backbone
from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import InputError, StorageError
from fedmix_common.models.head import Head
from fedmix_common.models.whole import WholeModel
from fedmix_common.pretrained.encoder import encoder_of, loading
from fedmix_common.pretrained.store import folder_of


def write_folder(model: WholeModel, schema: DataSchema, target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists, and is not overwritten. Choose another name.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=target.parent) as partial:
            _fill(Path(partial) / "model", model, schema)
            (Path(partial) / "model").replace(target)
    except OSError as error:
        raise StorageError(f"Cannot write {target}: {error.strerror}.") from error


def _fill(folder: Path, model: WholeModel, schema: DataSchema) -> None:
    backbone, encoder = schema.backbone, model.features.encoder
    assert backbone
    shutil.copytree(folder_of(backbone.digest), folder, ignore=shutil.ignore_patterns(".*"))
    merged = _merged(encoder.network, backbone)
    with loading(backbone.name):
        merged.save_pretrained(folder, max_shard_size="100GB")  # type: ignore[operator]
    has_head = len(schema.columns) <= 1  # other columns need the table's own preprocessing
    if has_head:
        save_file(_folded(model.head, schema), folder / "head.safetensors")
        (folder / "classes.json").write_text(json.dumps(schema.classes))
    pages = Environment(
        loader=PackageLoader(__package__), undefined=StrictUndefined, trim_blocks=True
    )
    page = pages.get_template("README.md.jinja").render(
        backbone=backbone, family=encoder.family, has_head=has_head, is_regression=schema.target
    )
    (folder / "README.md").write_text(page + "\n", encoding="utf-8")


@torch.no_grad()
def _merged(trained: nn.Module, backbone: Backbone) -> nn.Module:
    from peft.tuners.lora import LoraLayer

    merged: nn.Module = encoder_of(backbone).network
    merged.load_state_dict(trained.state_dict(), strict=False)
    for name, layer in trained.named_modules():
        if isinstance(layer, LoraLayer):
            merged.get_parameter(f"{name}.weight").add_(layer.get_delta_weight("default"))
    return merged


def _folded(head: Head, schema: DataSchema) -> dict[str, torch.Tensor]:
    """For features of length 1, and for regression in the label's units."""
    mean, std = schema.target or (0.0, 1.0)
    weight, bias = head.linear.weight.detach(), head.linear.bias.detach()
    return {"weight": weight * head.scale * weight.shape[1] ** 0.5 * std, "bias": bias * std + mean}
