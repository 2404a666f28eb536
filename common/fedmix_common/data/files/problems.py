"""Problems with a file that settings can settle, gathered so that one message has them all."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fedmix_common.errors import InputError
from fedmix_common.experiment.data import Data


class UnsettledError(InputError):
    """`settings` are keys of `[data]` under which the file can be read as it is."""

    def __init__(self, problem: str, /, **settings: Any) -> None:
        self.problem, self.settings = problem, settings
        line = " ".join(as_option(key, value) for key, value in settings.items())
        super().__init__(f"{problem}\nTo go on, add: {line}" if line else problem)


class Problems:
    def __init__(self, data: Data) -> None:
        self._data = data
        self._found: list[UnsettledError] = []

    def add(self, problem: str, /, **settings: Any) -> None:
        self._found.append(UnsettledError(problem, **settings))

    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except UnsettledError as error:
            self._found.append(error)

    def refuse(self, without: str = "") -> None:
        """Raise them as one, if there are any. A list adds to what its key already holds."""
        if not self._found:
            return
        settings: dict[str, Any] = {}
        for error in self._found:
            for key, value in error.settings.items():
                if isinstance(value, list):
                    earlier = settings.get(key) or getattr(self._data, key) or []
                    settings[key] = list(dict.fromkeys([*earlier, *value]))
                else:
                    settings.setdefault(key, value)
        settings.pop(without, None)
        problems = [error.problem for error in self._found]
        rest = [f"There are {len(problems) - 12} more problems."] if len(problems) > 12 else []
        raise UnsettledError("\n".join([*problems[:12], *rest]), **settings)


def as_option(key: str, value: Any) -> str:
    is_plain = isinstance(value, str) and '"' not in value and "'" not in value
    text = value if is_plain else json.dumps(value, ensure_ascii=False)
    return "--set " + shlex.quote(f"data.{key}={text}")
