"""Initial weights from a file."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fedmix_common.errors import InputError


def load_weights(model: nn.Module, path: str, num_classes: int) -> None:
    """Load every tensor, but keep the fresh head if the file's is for other classes."""
    read = _read_state_dict if Path(path).suffix in (".pth", ".pt") else _read_safetensors
    state = model.state_dict(keep_vars=True)
    # Files from before PyTorch counted BatchNorm's batches lack the count.
    counts = {name: own for name, own in state.items() if name.endswith("num_batches_tracked")}
    stored = counts | read(path)
    stored |= {name: state[name] for name in _resized_head(model, stored, num_classes)}
    # safetensors' save_model keeps one name of a tied tensor.
    given = {id(state[name]) for name in stored.keys() & state.keys()}
    problems = [f"{name} is missing" for name, own in state.items() if id(own) not in given]
    for name, tensor in stored.items():
        if name not in state:
            problems.append(f"the model has no {name}")
        elif tensor.shape != state[name].shape:
            problems.append(f"{name} is {tuple(tensor.shape)}, not {tuple(state[name].shape)}")
        elif tensor.isnan().any():
            problems.append(f"{name} holds NaN")
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise InputError(
            f"model.weights {path} does not fit the model: {'; '.join(problems[:5])}{more}."
        )
    model.load_state_dict(stored, strict=False)


def _read_safetensors(path: str) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read model.weights {path} as safetensors: {error}. "
            "A file from torch.save must end in .pth or .pt."
        ) from None


def _read_state_dict(path: str) -> dict[str, Tensor]:
    remedy = "Save only the weights, with torch.save(model.state_dict(), path)."
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"Cannot read model.weights {path}: {error}") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"model.weights {path} is damaged, or holds objects that would run code when loaded. "
            + remedy
        ) from error
    if not isinstance(stored, dict) or not all(map(torch.is_tensor, stored.values())):
        raise InputError(f"model.weights {path} is not a dict of tensors. {remedy}")
    return stored


def _resized_head(model: nn.Module, stored: dict[str, Tensor], num_classes: int) -> list[str]:
    heads = [
        dict(layer.named_parameters(prefix, recurse=False))
        for prefix, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d) and len(layer.weight) == num_classes
    ]
    head = heads[-1] if heads else {}
    resized = all(
        name in stored
        and stored[name].shape != own.shape
        and stored[name].shape[1:] == own.shape[1:]
        for name, own in head.items()
    )
    return list(head) if resized else []
