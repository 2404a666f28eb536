"""A worker's plan as the options of `fedmix client`."""

import json

from fedmix_client.plan import WorkerPlan


def client_options(plan: WorkerPlan) -> list[str]:
    policy = plan.policy
    options = {
        "--invite": plan.invite,
        "--server": plan.server,
        "--data": plan.data,
        "--benchmark-data": plan.benchmark_data,
        "--name": plan.name,
        "--model": plan.model,
        "--method": plan.method,
        "--device": plan.device,
        "--threads": plan.threads,
        "--wait": plan.patience,
    }
    if plan.data:
        options |= {
            "--min-group": policy.min_group,
            "--epsilon": policy.epsilon,
            "--delta": policy.delta,
        }
    flags = {
        "--await-extension": plan.await_extension,
        "--allow-hidden-means": policy.allow_hidden_means,
        "--allow-new-release": policy.allow_new_release,
    }
    return [
        *(f"{option}={value}" for option, value in options.items() if value is not None),
        *(
            f"--set={key}={json.dumps(value, ensure_ascii=False)}"
            for key, value in plan.settings.items()
        ),
        *(option for option, is_given in flags.items() if is_given),
    ]
