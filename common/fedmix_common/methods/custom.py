"""A user's own method: loading its file, and tracing a mistake to its line."""

import copy
import difflib
import hashlib
import inspect
import logging
import traceback
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedmix_common.errors import FedmixError, InputError
from fedmix_common.methods.base import Method
from fedmix_common.methods.context import Tensors
from fedmix_common.user_code import run_file

log = logging.getLogger("fedmix")
_HOOKS = [name for name in vars(Method) if not name.startswith("_")]


class HookError(Exception):
    """A hook has returned or stored something that cannot be used."""

    def __init__(self, hook: str, problem: str) -> None:
        super().__init__(problem)
        self.hook = hook


class MethodFile:
    def __init__(self, spec: str) -> None:
        """Runs `FILE.py:CLASS`, so trust its source."""
        self.digest = method_digest(spec)
        file, _, name = spec.rpartition(":")
        self._path = Path(file).expanduser().resolve()
        with self.tracing_mistakes():
            found = getattr(run_file(file), name, None)
        if not (isinstance(found, type) and issubclass(found, Method)):
            raise InputError(f"{self._path} has no class {name} that derives from fedmix.Method.")
        self._class = found
        self._check_hooks()

    def make(self, options: Mapping[str, Any]) -> Method:
        signature = inspect.signature(self._class)
        try:
            signature.bind(**options)
        except TypeError as error:
            name = self._class.__name__
            raise self._mistake(
                "__init__", f"method.options do not fit {name}{signature}: {error}"
            ) from None
        with self.tracing_mistakes():
            return self._class(**copy.deepcopy(options))

    @contextmanager
    def tracing_mistakes(self) -> Iterator[None]:
        try:
            yield
        except FedmixError:
            raise
        except HookError as error:
            raise self._mistake(error.hook, str(error)) from error
        except SyntaxError as error:
            raise InputError(f"{error.filename}, line {error.lineno}: {error.msg}") from error
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            if own := [frame for frame in frames if frame.filename == str(self._path)]:
                where = f"{self._path}, line {own[-1].lineno}, in {own[-1].name}"
                raise InputError(f"{where}: {type(error).__name__}: {error}") from error
            if any(frame.name == "backward" for frame in frames):  # after the loss has returned
                raise self._mistake("loss", f"its gradient failed: {error}") from error
            raise

    def _check_hooks(self) -> None:
        own = [name for name in vars(self._class) if name not in _HOOKS and name[0] != "_"]
        for hook in _HOOKS:
            wanted = inspect.signature(getattr(Method, hook)).parameters
            try:
                inspect.signature(getattr(self._class, hook)).bind(*wanted)
            except TypeError:
                raise self._mistake(hook, f"it must take ({', '.join(wanted)}).") from None
            is_missing = getattr(self._class, hook) is getattr(Method, hook)
            if is_missing and (close := difflib.get_close_matches(hook, own, 1, 0.85)):
                log.warning("%s", self._mistake(close[0], f"this is no hook. Is it {hook}?"))

    def _mistake(self, hook: str, problem: str) -> InputError:
        code = getattr(inspect.unwrap(getattr(self._class, hook)), "__code__", None)
        if code and (code.co_filename == str(self._path) or not hasattr(Method, hook)):
            return InputError(
                f"{code.co_filename}, line {code.co_firstlineno}, in {hook}: {problem}"
            )
        return InputError(f"{self._path}, in {self._class.__name__}: {problem}")


def method_digest(spec: str) -> str:
    """Equal on two machines only if they name the same class in the same text."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"A method of your own is named as FILE.py:CLASS, not {spec!r}.")
    try:
        lines = Path(file).expanduser().read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"Cannot read the method's file {file}: {error.strerror}.") from None
    return hashlib.sha256(b"\n".join([name.encode(), *lines])).hexdigest()


def tracing_mistakes(file: MethodFile | None) -> AbstractContextManager[None]:
    return file.tracing_mistakes() if file else nullcontext()


def as_tensors(values: object, hook: str, what: str) -> Tensors:
    """A copy on the CPU, of what a hook has returned or stored."""
    if not isinstance(values, Mapping):
        raise HookError(hook, f"{what} must be a dict of tensors, not a {type(values).__name__}.")
    for name, value in values.items():
        if not isinstance(name, str) or not isinstance(value, Tensor | int | float):
            found = f"{name!r} is a {type(value).__name__}"
            raise HookError(hook, f"{what} must hold tensors under strings, but {found}.")
    return {
        name: torch.as_tensor(value).detach().to("cpu", copy=True).contiguous()
        for name, value in values.items()
    }
