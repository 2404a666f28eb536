"""Initial weights from a safetensors file."""

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fedmix_common.errors import InputError


def load_weights(model: nn.Module, path: str, num_classes: int) -> None:
    """Load every tensor, but keep the fresh head if the file's is for other classes."""
    try:
        stored = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read model.weights {path} as safetensors: {error}") from None
    state = model.state_dict(keep_vars=True)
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
