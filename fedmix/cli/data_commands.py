"""`fedmix inspect`, `evaluate` and `predict`."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedmix.cli import options
from fedmix.cli.console import show_log
from fedmix.cli.worker_options import built_by, site_policy
from fedmix_client.site.policy import SitePolicy

Inputs = Annotated[
    Path, Argument(metavar="PATH", help="A folder of images, a table, an .npz or LEAF JSON.")
]
Client = Annotated[
    str | None, Option(metavar="NAME", help="Whose model, if the method gives each client its own.")
]
Threshold = Annotated[
    float | None,
    Option(metavar="P", help="Of two classes, predict the positive one from this probability up."),
]


@built_by("policy", site_policy)
def inspect(
    experiment: options.ExperimentArgument = "demo",
    settings: options.Settings = None,
    data: options.SiteData = None,
    out: Annotated[Path, Option(metavar="DIR", help="Where the means go.")] = Path("inspection"),
    *,
    policy: SitePolicy,
) -> None:
    """Show how the data splits and what is shared; with --data, all that a site would send."""
    from fedmix.inspection import inspect_benchmark, inspect_site

    show_log()
    if data is not None:
        as_site = [*(settings or ()), "data.source=sites"]
        lines = inspect_site(data, policy, options.experiment_from(experiment, as_site), out)
    else:
        policy.refuse_without_data()
        lines = inspect_benchmark(options.experiment_from(experiment, settings), out)
    print("\n".join(lines))  # at once, so that the files are written even if a pipe closes


def evaluate(
    run_dir: options.RunDir,
    path: Inputs,
    model: options.Model = None,
    settings: options.Reading = None,
    client: Client = None,
    threshold: Threshold = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Score a run's model on labelled records."""
    from fedmix import inference
    from fedmix.cli.evaluation import lines_of

    show_log()
    keys = options.keys_from(settings)
    score = inference.evaluate(
        run_dir, path, model, settings=keys, client=client, threshold=threshold
    )
    if as_json:
        totals = {"records": score.records, "loss": score.loss}
        print(json.dumps(totals | score.figures() | score.tables()))
    else:
        print("\n".join(lines_of(score)))


def predict(
    run_dir: options.RunDir,
    path: Inputs,
    model: options.Model = None,
    settings: options.Reading = None,
    client: Client = None,
    threshold: Threshold = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add a column for each class.")
    ] = False,
) -> None:
    """Print the predicted class or value of each input, as CSV."""
    from fedmix import inference

    show_log()
    keys = options.keys_from(settings)
    rows = inference.predict(
        run_dir,
        path,
        model,
        settings=keys,
        client=client,
        threshold=threshold,
        probabilities=probabilities,
    )
    inference.write_predictions(rows, sys.stdout, probabilities)
