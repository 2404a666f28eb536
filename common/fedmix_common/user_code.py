"""Running a user's own file, which only this machine's owner may name."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType


def run_file(file: str) -> ModuleType:
    path = Path(file).expanduser().resolve(strict=True)
    root = path.parent
    while root.name.isidentifier() and (root / "__init__.py").exists():
        root = root.parent
    # As for a script, the files beside it can be imported, and so can its package.
    for folder in map(str, (path.parent, root)):
        if folder not in sys.path:
            sys.path.append(folder)
    # Relative imports go through a package of our own, so no installed one can be in their way.
    top = f"_fedmix_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    sys.modules[top] = ModuleType(top)
    sys.modules[top].__path__ = [str(root)]
    name = ".".join([top, *path.parent.relative_to(root).parts, "_fedmix_file"])
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader  # true of every .py path
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
