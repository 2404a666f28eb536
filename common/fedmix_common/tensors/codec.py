"""Between torch tensors and flat ones."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor, nn

from fedmix_common.errors import InputError
from fedmix_common.tensors.flat import (
    ITEM_BYTES,
    FlatTensors,
    Layout,
    Spec,
    arrange,
    specs_by_run,
    values_in,
)

_Place = tuple[torch.dtype, int, int]  # with the offset in bytes, and the number of values


def layout_of(tensors: Mapping[str, Tensor]) -> Layout:
    specs = []
    for name, tensor in tensors.items():
        is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided
        dtype = str(tensor.dtype).removeprefix("torch.") if is_dense else ""
        if dtype not in ITEM_BYTES:
            raise InputError(f"The model's {name} is not a dense tensor of real numbers.")
        specs.append(Spec(name, dtype, tuple(tensor.shape)))
    return arrange(specs)


def parameter_names(model: nn.Module) -> set[str]:
    """The keys of the state_dict that training moves by gradients, as opposed to buffers."""
    named = model.named_parameters(remove_duplicate=False)
    return {
        name for name, tensor in named if tensor.is_floating_point()
    } & model.state_dict().keys()


@torch.no_grad()
def pack(tensors: Mapping[str, Tensor], layout: Layout | None = None) -> FlatTensors:
    """Copy tensors, from any device and with any strides, into one new buffer."""
    flat = FlatTensors.empty(layout_of(tensors) if layout is None else layout)
    for name, view in unpack(flat).items():
        view.copy_(tensors[name])
    return flat


def unpack(flat: FlatTensors) -> dict[str, Tensor]:
    """The tensors, as views of the buffer."""
    return {name: _view(flat, *place).view(shape) for name, shape, place in _places(flat.layout)}


def runs(flat: FlatTensors) -> list[Tensor]:
    """One flat view for each dtype, so arithmetic costs the same for 2 tensors as for 200."""
    return [_view(flat, *place) for place in _run_places(flat.layout)]


@torch.no_grad()
def runs_of(tensors: Mapping[str, Tensor], layout: Layout) -> list[Tensor]:
    """A copy of what `runs(pack(tensors))` holds, which stays on the tensors' device."""
    return [
        torch.cat([tensors[spec.name].flatten() for spec in run]).to(getattr(torch, run[0].dtype))
        for run in specs_by_run(layout)
    ]


def join_groups(groups: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Several dicts as one. A group's name must hold no slash."""
    return {f"{group}/{name}": own for group in groups for name, own in groups[group].items()}


def split_groups(tensors: Mapping[str, Tensor]) -> defaultdict[str, dict[str, Tensor]]:
    groups: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups[group][name] = tensor
    return groups


@lru_cache(maxsize=8)
def _places(layout: Layout) -> list[tuple[str, tuple[int, ...], _Place]]:
    offsets = accumulate((spec.nbytes for spec in layout), initial=0)
    return [
        (spec.name, spec.shape, (getattr(torch, spec.dtype), offset, spec.values))
        for spec, offset in zip(layout, offsets, strict=False)
    ]


@lru_cache(maxsize=8)
def _run_places(layout: Layout) -> list[_Place]:
    places = {name: place for name, _, place in _places(layout)}
    return [(*places[run[0].name][:2], values_in(run)) for run in specs_by_run(layout)]


def _view(flat: FlatTensors, dtype: torch.dtype, offset: int, values: int) -> Tensor:
    if not values:  # frombuffer refuses empty views
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer(flat.buffer, dtype=dtype, count=values, offset=offset)
