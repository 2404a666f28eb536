"""A worker's plan as the options of `fedmix client`, which are named after its fields."""

import json
from dataclasses import fields

from fedmix_client.plan import WorkerPlan


def client_options(plan: WorkerPlan) -> list[str]:
    values = {
        field.name: getattr(part, field.name)
        for part in (plan, plan.policy)
        for field in fields(part)
        if field.init and field.name not in ("policy", "settings", "owns_process")
    }
    values["wait"] = values.pop("patience")
    words = []
    for name, value in values.items():
        option = "--" + name.replace("_", "-")
        if value is True:
            words.append(option)
        elif value is not None and value is not False:
            words.append(f"{option}={value}")
    for key, value in plan.settings.items():
        words.append(f"--set={key}={json.dumps(value, ensure_ascii=False)}")
    return words
