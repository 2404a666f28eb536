"""Prints docs/configuration.md, from the experiment schema."""

import json
from itertools import groupby
from typing import Literal, get_args, get_origin

from fedmix_common.experiment.schema import KEYS
from fedmix_common.experiment.section import Only

INTRODUCTION = """\
# Configuration

<!-- Made by `make docs` from the schema. -->

An experiment is a preset's name or a TOML file, and `--set KEY=VALUE` overrides any key:

```toml
rounds = 50

[partition]
kind = "dirichlet"
alpha = 0.1

[method]
name = "fedmix"
lam = 0.05
```

```sh
fedmix run mine.toml --set method.name=fedavg --out runs/mine-fedavg
```

A file starts from the defaults below, and its paths are relative to the file. Unknown keys and
impossible values are refused before anything starts. So is a changed key that has no meaning in the
experiment, unless an override took its meaning away: `lam` above is simply dropped for FedAvg.

The tables show the defaults under `recipe = "plain"`. The default recipe, `"tuned"`,
[changes some of them](method.md#the-recipe), unless you set them.
"""


def choices(annotation):
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return [choice for part in get_args(annotation) for choice in choices(part)]


def row(key):
    field = KEYS[key]
    default = field.get_default(call_default_factory=True)
    text = " ".join(field.description.split())
    if len(options := choices(field.annotation)) > 1:
        text += f" One of {', '.join(f'`{option}`' for option in options)}."
    for mark in field.metadata:
        if isinstance(mark, Only):
            others = [
                each for each in choices(KEYS[mark.key].annotation) if each not in mark.values
            ]
            is_shorter = len(others) < len(mark.values)
            rule = f"Not when {Only(mark.key, *others)}" if is_shorter else f"Only when {mark}"
            text += f" {rule}."
    shown = "" if default in (None, [], {}) else f"`{json.dumps(default)}`"
    return f"| `{key.rpartition('.')[2]}` | {shown} | {text} |"


print(INTRODUCTION, end="")
for table, keys in groupby(KEYS, key=lambda key: key.rpartition(".")[0]):
    print(f"\n## {f'`[{table}]`' if table else 'Top level'}\n")
    print("| Key | Default | Meaning |\n|---|---|---|", *map(row, keys), sep="\n")
