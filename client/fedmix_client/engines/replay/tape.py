"""The kernels that a step calls, written out as one flat function.

That leaves behind modules, rules, autograd and most views, which are half of a small model's step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tag, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__)


def _geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _tensors(values: Any) -> list[Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for value in values for tensor in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []


@dataclass(frozen=True)
class _Temporary:
    name: str
    geometry: Any
    dtype: torch.dtype


class Tape(TorchDispatchMode):
    """Runs `step` as usual, and notes what it does. `obstacle` says why it cannot be repeated."""

    def __init__(self, step: Callable[[], Tensor], device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.obstacle: str | None = None
        self.lines: list[str] = []
        self._device = device
        self._constants: dict[str, Any] = {}  # every object that the lines refer to
        self._temporaries: WeakKeyDictionary[Any, _Temporary] = WeakKeyDictionary()
        self._last_use: dict[str, int] = {}
        with _Reads(self), self:
            result = step()
        self.lines.append(f"return {self._refer(result)}")

    def is_same_as(self, other: "Tape") -> bool:
        def identities(tape: Tape) -> list[Any]:
            return [
                (each.data_ptr(), _geometry(each)) if isinstance(each, Tensor) else repr(each)
                for each in tape._constants.values()
            ]

        return self.lines == other.lines and identities(self) == identities(other)

    def function(self) -> Callable[[], Tensor]:
        """The source holds only names made here, never text from a model."""
        lines = list(self.lines)
        for name, line in self._last_use.items():
            lines[line] += f"; del {name}"
        scope = {**self._constants, "below_autograd": torch._C._AutoDispatchBelowADInplaceOrView}
        exec("\n  ".join(["def step():\n with below_autograd():", *lines]), scope)
        step: Callable[[], Tensor] = scope["step"]
        return step

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use would import the compiler, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out = func(*args, **kwargs)
        inputs, outputs = _tensors([args, list(kwargs.values())]), _tensors(out)
        self.obstacle = self.obstacle or self._obstacle_in(func, inputs + outputs)
        if self.obstacle or Tag.inplace_view in func.tags:
            return out
        given = {tensor.untyped_storage() for tensor in inputs}
        is_view = outputs and all(tensor.untyped_storage() in given for tensor in outputs)
        if func._schema.is_mutable or not is_view:  # a view is made where it is used
            arguments = [self._refer(each) for each in args]
            arguments += [f"{name}={self._refer(each)}" for name, each in kwargs.items()]
            call = f"{self._constant(func._op)}({', '.join(arguments)})"
            self.lines.append(f"{self._bind(out, given)} = {call}")
        return out

    def _obstacle_in(self, func: Any, tensors: list[Tensor]) -> str | None:
        if func.namespace != "aten" or func.overloadpacket in (_aten.set_, _aten.resize_):
            return f"it calls {func}"
        if any(argument.is_out for argument in func._schema.arguments):
            return f"it calls {func}"
        if Tag.data_dependent_output in func.tags or (
            Tag.dynamic_output_shape in func.tags
            and (func is not _aten.index.Tensor or any(t.element_size() == 1 for t in tensors))
        ):
            return f"what follows {func} depends on values"
        for tensor in tensors:
            is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_complex()
            if not is_plain or tensor.layout != torch.strided or tensor.is_nested:
                return f"{func} meets a tensor that is not dense and real"
            if tensor.device.type != self._device.type:
                return f"{func} meets a tensor on {tensor.device}"
        return None

    def _refer(self, value: Any) -> str:
        if isinstance(value, list | tuple) and _tensors(value):
            return f"[{', '.join(map(self._refer, value))}]"
        if not isinstance(value, Tensor):
            return self._constant(value)
        base = self._temporaries.get(value.untyped_storage())
        if base is None:  # it outlives the step, as weights and inputs do
            return self._constant(value.detach())
        if base.dtype != value.dtype:
            self.obstacle = "it reads a tensor as another type"
        self._last_use[base.name] = len(self.lines)
        geometry = _geometry(value)
        return base.name if geometry == base.geometry else f"{base.name}.as_strided{geometry}"

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def _bind(self, out: Any, given: set[Any]) -> str:
        if isinstance(out, list | tuple):
            return f"[{', '.join(self._bind(each, given) for each in out)}]"
        if not isinstance(out, Tensor) or out.untyped_storage() in given:
            return "_"
        name = f"t{len(self._last_use)}"
        self._temporaries[out.untyped_storage()] = _Temporary(name, _geometry(out), out.dtype)
        self._last_use[name] = len(self.lines)
        return name


class _Reads(TorchFunctionMode):
    """Notices the ways to a tensor's values that call no kernel."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS:
            self._tape.obstacle = f"it calls {func.__name__}"
        return func(*args, **(kwargs or {}))
