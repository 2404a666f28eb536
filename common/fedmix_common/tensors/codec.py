"""Between torch tensors and bundles."""

from collections.abc import Mapping
from itertools import groupby

import torch
from torch import Tensor, nn

from fedmix_common.errors import InputError
from fedmix_common.tensors.bundle import ITEM_BYTES, Bundle, Layout, Spec, arrange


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
def pack(tensors: Mapping[str, Tensor]) -> Bundle:
    """Copy tensors, from any device and with any strides, into a new bundle."""
    bundle = Bundle.empty(layout_of(tensors))
    for name, view in unpack(bundle).items():
        view.copy_(tensors[name])
    return bundle


def unpack(bundle: Bundle) -> dict[str, Tensor]:
    """The bundle's tensors, as views of its buffer."""
    tensors, offset = {}, 0
    for spec in bundle.layout:
        tensors[spec.name] = _view(bundle, spec.dtype, offset, spec.values).view(spec.shape)
        offset += spec.nbytes
    return tensors


def runs(bundle: Bundle) -> list[Tensor]:
    """One flat view for each dtype, so arithmetic costs the same for 2 tensors as for 200."""
    views, offset = [], 0
    for dtype, specs in groupby(bundle.layout, key=lambda spec: spec.dtype):
        values = sum(spec.values for spec in specs)
        if values:
            views.append(_view(bundle, dtype, offset, values))
        offset += values * ITEM_BYTES[dtype]
    return views


def _view(bundle: Bundle, dtype: str, offset: int, values: int) -> Tensor:
    if not values:  # frombuffer refuses empty views
        return torch.empty(0, dtype=getattr(torch, dtype))
    return torch.frombuffer(bundle.buffer, dtype=getattr(torch, dtype), count=values, offset=offset)
