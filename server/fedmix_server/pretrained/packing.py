"""A model's folder as the few plain files that sites get, and what it asks of its inputs."""

import json
from pathlib import Path
from typing import Any

import torch

from fedmix_common import limits
from fedmix_common.data.backbone import MAX_TOKENS, Backbone
from fedmix_common.errors import InputError
from fedmix_common.pretrained.encoder import load_encoder, loading
from fedmix_common.pretrained.families import TIMM
from fedmix_common.pretrained.store import digest_of

_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}
_LOCAL = {"local_files_only": True, "trust_remote_code": False}


def pack(source: Path, out: Path, name: str, image_size: int | None) -> Backbone:
    encoder = load_encoder(source, name)
    network, takes = encoder.network, encoder.family.takes
    with loading(name), torch.no_grad():
        if 4 * network.num_parameters() > limits.MODEL_BYTES // 2:
            raise InputError(f"it is past the limit of {limits.MODEL_BYTES // 2:,} bytes")
        network.save_pretrained(out, max_shard_size=limits.MODEL_BYTES)
        if takes == "text":
            inputs, example = _of_text(source, out, network.config), torch.zeros(1, 4).long()
        else:
            inputs = _of_images(source, out, network.config)
            inputs["size"] = image_size or inputs["size"]
            example = torch.zeros(1, 3, inputs["size"], inputs["size"])
        width = encoder(example).shape[1]
        return Backbone(name=name, digest=digest_of(out), takes=takes, width=width, **inputs)


def _of_text(source: Path, out: Path, config: Any) -> dict[str, Any]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(source, config=config, **_LOCAL)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what it makes of no files
        raise InputError("it has no tokeniser")
    tokenizer.save_pretrained(out)
    if not (out / "tokenizer.json").exists():
        raise InputError("its tokeniser cannot be written as a tokenizer.json")
    # RoBERTa and its kin number their positions from 2.
    is_offset = config.model_type in ("roberta", "xlm-roberta", "camembert", "mpnet")
    positions = getattr(config, "max_position_embeddings", MAX_TOKENS) - 2 * is_offset
    lengths = [MAX_TOKENS, tokenizer.model_max_length, positions]
    if (sentences := source / "sentence_bert_config.json").exists():
        lengths.append(json.loads(sentences.read_bytes()).get("max_seq_length") or MAX_TOKENS)
    return {"tokens": min(lengths)}


def _of_images(source: Path, out: Path, config: Any) -> dict[str, Any]:
    if config.model_type == TIMM:
        from timm.data.config import resolve_data_config

        own = resolve_data_config(pretrained_cfg=config.pretrained_cfg)
        return {
            "size": own["input_size"][-1],
            "crop": None if own["crop_mode"] == "squash" else min(1.0, own["crop_pct"]),
            "resample": _FILTERS.get(own["interpolation"], 3),
            "mean": [255 * value for value in own["mean"]],
            "std": [255 * value for value in own["std"]],
        }
    from transformers import AutoImageProcessor

    if not (source / "preprocessor_config.json").exists():
        raise InputError("it has no preprocessor_config.json to give its size and scaling")
    processor = AutoImageProcessor.from_pretrained(source, **_LOCAL)
    processor.save_pretrained(out)
    own = processor.to_dict()
    size = resized = own["size"].get("shortest_edge") or own["size"]["height"]
    crop = own.get("crop_pct") if size < 384 else None  # as ConvNeXt's processor has it
    if own.get("do_center_crop"):
        size = own["crop_size"]["height"]
        crop = min(1.0, size / resized)
    unit = 1 / own["rescale_factor"] if own.get("do_rescale") else 1.0
    mean, std = (own["image_mean"], own["image_std"]) if own.get("do_normalize") else (0.0, 1.0)
    return {
        "size": size,
        "crop": crop,
        "resample": int(own["resample"]),
        "mean": (unit * torch.tensor(mean)).expand(3).tolist(),
        "std": (unit * torch.tensor(std)).expand(3).tolist(),
    }
