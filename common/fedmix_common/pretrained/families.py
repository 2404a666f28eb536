"""The kinds of model that may be built, and the keys of a configuration that may steer them.

A configuration is a stranger's word. `transformers` has kinds and keys that fetch kernels or open
other files, so only these are let through.
"""

import json
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fedmix_common.data.backbone import Takes
from fedmix_common.errors import InputError

TIMM = "timm_wrapper"


class Family(NamedTuple):
    model_class: str
    takes: Takes
    # `both` is the class token beside the mean of all tokens, and `own` the model's pooled output.
    pooling: Literal["mean", "both", "own"]
    has_fresh_pooler: bool = False  # most checkpoints lack its weights


FAMILIES = {
    "albert": Family("AlbertModel", "text", "mean", True),
    "bert": Family("BertModel", "text", "mean", True),
    "camembert": Family("CamembertModel", "text", "mean", True),
    "deberta-v2": Family("DebertaV2Model", "text", "mean"),
    "distilbert": Family("DistilBertModel", "text", "mean"),
    "electra": Family("ElectraModel", "text", "mean"),
    "gpt2": Family("GPT2Model", "text", "mean"),
    "modernbert": Family("ModernBertModel", "text", "mean"),
    "mpnet": Family("MPNetModel", "text", "mean", True),
    "roberta": Family("RobertaModel", "text", "mean", True),
    "t5": Family("T5EncoderModel", "text", "mean"),
    "xlm-roberta": Family("XLMRobertaModel", "text", "mean", True),
    "beit": Family("BeitModel", "images", "own"),
    "clip_vision_model": Family("CLIPVisionModel", "images", "own"),
    "convnext": Family("ConvNextModel", "images", "own"),
    "convnextv2": Family("ConvNextV2Model", "images", "own"),
    "deit": Family("DeiTModel", "images", "both", True),
    "dinov2": Family("Dinov2Model", "images", "both"),
    "dinov2_with_registers": Family("Dinov2WithRegistersModel", "images", "both"),
    "dinov3_vit": Family("DINOv3ViTModel", "images", "both"),
    "efficientnet": Family("EfficientNetModel", "images", "own"),
    "mobilenet_v2": Family("MobileNetV2Model", "images", "own"),
    "regnet": Family("RegNetModel", "images", "own"),
    "resnet": Family("ResNetModel", "images", "own"),
    "siglip_vision_model": Family("SiglipVisionModel", "images", "own"),
    "swin": Family("SwinModel", "images", "own"),
    "swinv2": Family("Swinv2Model", "images", "own"),
    TIMM: Family("TimmWrapperModel", "images", "own"),
    "vit": Family("ViTModel", "images", "both", True),
}
_TWO_TOWERS = {"clip": "clip_vision_model", "siglip": "siglip_vision_model"}
_TIMM_ARGUMENTS = re.compile(
    r"img_size|in_chans|patch_size|depths?|embed_dim|dims|num_heads|mlp_ratio|layers|channels"
    r"|global_pool|class_token|reg_tokens|init_values|dynamic_img_size|drop_path_rate"
)


def read_config(folder: Path) -> tuple[Family, Any]:
    """The family, and its configuration with none but the model's own keys."""
    import transformers

    try:
        values = dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        raise InputError("it has no readable config.json") from None
    kind = str(values.get("model_type", TIMM if "architecture" in values else None))
    if kind in _TWO_TOWERS:
        kind, values = _TWO_TOWERS[kind], values["vision_config"]
    if kind not in FAMILIES:
        raise InputError(
            f"its kind is {kind[:40]!r}, and a model's own code is never run. "
            f"These kinds are known: {', '.join(sorted(FAMILIES))}"
        )
    config_class = getattr(transformers, FAMILIES[kind].model_class).config_class
    own = config_class().to_dict().keys() - transformers.PreTrainedConfig().to_dict().keys()
    if kind == TIMM:
        values["model_args"] = dict(values.get("model_args") or {})
        values["model_args"].pop("num_classes", None)  # its own head is not built
        _check_timm(values)
        own = {"architecture", "model_args", "pretrained_cfg"}  # the last only describes inputs
    kept = {key: value for key, value in values.items() if key in own and key[0] != "_"}
    return FAMILIES[kind], config_class(**kept)


def _check_timm(values: dict[str, Any]) -> None:
    """An architecture's name may also be a hub's address, and an argument a file's."""
    import timm

    if values.get("architecture") not in timm.list_models():
        raise InputError(f"timm has no architecture {str(values.get('architecture'))[:60]!r}")
    for name in values["model_args"]:
        if not _TIMM_ARGUMENTS.fullmatch(name):
            raise InputError(f"its timm argument {name[:40]!r} is not supported")
