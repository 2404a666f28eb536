"""An option that is really an experiment's key gets the `--set` that was meant."""

import shlex
from typing import Any

from typer.core import TyperCommand

from fedmix_common.errors import InputError


class HintingCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = {option for parameter in self.get_params(ctx) for option in parameter.opts}
        for word, following in zip(args, [*args[1:], "--"], strict=False):
            option, _, value = word.partition("=")
            if "--set" in known and option.startswith("--") and option not in known:
                _suggest_key(option, value or ("VALUE" if following[:2] == "--" else following))
        return super().parse_args(ctx, args)


def _suggest_key(option: str, value: str) -> None:
    from fedmix_common.experiment.schema import KEYS

    word = option.removeprefix("--").replace("-", "_")
    settings = [
        f"--set {shlex.quote(f'{key}={value}')}"
        for key in ([word] if word in KEYS else KEYS)
        if word in (key, key.replace(".", "_"), key.rpartition(".")[2])
        or key in (f"{word}.name", f"{word}.path", f"{word}.kind")
    ]
    if settings:
        raise InputError(f"There is no option {option}. Did you mean {' or '.join(settings)}?")
