"""From a model's name to the function that makes it."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import cast

from torch import nn

from fedmix_common.errors import InputError
from fedmix_common.models.builtin import BUILT_IN
from fedmix_common.models.vision import torchvision_model

ModelFactory = Callable[[tuple[int, ...], int], nn.Module]


def resolve_factory(name: str) -> ModelFactory:
    """Find a factory. `FILE.py:NAME` and `MODULE:NAME` run that code, so trust their source."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    source, _, attribute = name.rpartition(":")
    if source == "torchvision":
        return partial(torchvision_model, attribute)
    if not source:
        raise InputError(
            f"Unknown model {name!r}. Use {', '.join(BUILT_IN)}, torchvision:NAME or FILE.py:NAME."
        )
    try:
        module = _run_file(source) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        raise InputError(f"Cannot import {source}: {type(error).__name__}: {error}") from error
    factory = getattr(module, attribute, None)
    if not callable(factory) or isinstance(factory, nn.Module):
        raise InputError(f"{source} has no function {attribute}(input_shape, num_classes).")
    return cast(ModelFactory, factory)


def _run_file(file: str) -> ModuleType:
    path = Path(file).expanduser().resolve(strict=True)
    root = path.parent
    while root.name.isidentifier() and (root / "__init__.py").exists():
        root = root.parent
    # As for a script, the files beside it can be imported, and so can its package.
    for folder in map(str, (path.parent, root)):
        if folder not in sys.path:
            sys.path.append(folder)
    # Relative imports go through a package of our own, so no installed one can be in their way.
    top = f"_fedmix_model_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    sys.modules[top] = ModuleType(top)
    sys.modules[top].__path__ = [str(root)]
    name = ".".join([top, *path.parent.relative_to(root).parts, "_fedmix_factory"])
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader  # true of every .py path
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
