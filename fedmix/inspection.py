"""What the data looks like, how it splits, and what would be shared."""

import csv
import io
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from fedmix.inference import as_cell
from fedmix.pictures import as_images, as_png, in_stored_units, labels_in_stored_units
from fedmix.wording import counted
from fedmix_client.budget.preview import plan_of
from fedmix_client.budget.site import BudgetSite
from fedmix_client.means.centres import Centres
from fedmix_client.means.sharing import class_sums, release_means
from fedmix_client.site.policy import SitePolicy
from fedmix_client.site.site import Site
from fedmix_common.data.backbone import Backbone
from fedmix_common.data.benchmark import load_benchmark
from fedmix_common.data.description import Scale, SiteDescription
from fedmix_common.data.files import DataSource
from fedmix_common.data.names import listed
from fedmix_common.data.records import Means
from fedmix_common.data.schema import UNNAMED_LABEL, DataSchema
from fedmix_common.errors import InputError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.indices import pack_file
from fedmix_common.pretrained.forms import wanted_by
from fedmix_common.storage import write_atomically
from fedmix_common.wire import fedmix_pb2 as pb
from fedmix_server.means.centres import pool_of
from fedmix_server.population.adoption import BudgetWanted
from fedmix_server.pretrained.finding import Backbones

_ROWS_SHOWN = 20
_TILE_SIDE = 96


def inspect_benchmark(experiment: Experiment, out: Path) -> Iterator[str]:
    """Lines to print. The partition and the means that the clients would share go to `out`."""
    path = experiment.data.path
    benchmark = load_benchmark(experiment, Path(path) if path else None, Backbones(experiment))
    schema, clients = benchmark.schema, benchmark.clients
    sizes = sorted(map(len, clients.values()))
    yield f"Inputs: {schema.summary}" + (" in 16 bits" if schema.deep else "")
    for column in schema.columns:
        values = column.categories
        kind = "(number)" if values is None else f"(category): one of {listed(values)}"
        yield f"  {column.name!r} {'(text)' if column.is_text else kind}"
    yield from _backbone(schema.backbone)
    yield from _quantiles(schema)
    if schema.label:
        yield f"Label: {schema.label!r}"
    yield (
        _labels(schema.target)
        if schema.target
        else f"Classes: {listed(schema.classes, _ROWS_SHOWN)}"
    )
    yield f"Records: {sum(sizes)} for training and {len(benchmark.test)} for testing"
    if benchmark.validation:
        yield f"Held out to choose the best round: {len(benchmark.validation)}"
    if held_out := sum(map(len, benchmark.held_out.values())):
        yield f"Held out by the clients, to score their own models: {held_out}"
    yield f"Clients: {len(sizes)}, with {sizes[0]} to {sizes[-1]} records each"
    rows = []
    for name, subset in clients.items():
        y = subset.records.y[subset.rows]
        mean = (
            y.mean()[None] if schema.target else y.bincount(minlength=len(schema.classes)) / len(y)
        )
        rows.append(
            f"  {name}: {len(y)} records: {_mix(labels_in_stored_units(mean, schema), schema)}"
        )
    yield from _first(rows)
    if not _is_input(file := out / "partition.json", experiment):
        write_atomically(file, benchmark.partition_json())
        yield f"Wrote {file}"
    if not experiment.shares_means or experiment.method.layer:
        yield _no_means(experiment)
        return
    if experiment.shares_centres:
        pool = pool_of(class_sums(experiment, schema, clients, sum(sizes)), schema)
        if pool is None:
            yield _no_means(experiment)
            return
        x, y, signed = pool.x, pool.y, 0 if pool.spread is None else len(pool.spread)
        yield f"Shared: {_centres(len(y), signed)}"
    else:
        parts = [release_means(experiment, schema, name, 0, own) for name, own in clients.items()]
        x, y = torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts])
        yield f"Shared: {len(y)} means"
    if schema.kind != "text":
        x = in_stored_units(x, schema)
    yield from _write_means(Means(x, labels_in_stored_units(y, schema)), schema, out)


def inspect_site(
    data: DataSource, policy: SitePolicy, experiment: Experiment, out: Path
) -> Iterator[str]:
    """Lines to print: all that joining would send about the records. The ledger is not touched."""
    if policy.epsilon or experiment.has_budget:
        yield from _under_a_budget(data, policy, experiment, out)
        return
    site = Site(data, policy, experiment, dry=True)
    description = site.describe()
    backbone = Backbones(experiment)(wanted_by([description], experiment))
    site.use(backbone)
    release = site.release()
    yield "Nothing has been sent. Joining this experiment sends the following."
    terms = site.terms
    yield f"Floor: {terms.floor} records. Privacy budget of the means: {terms.budget or 'none'}."
    yield from _description(description)
    yield "Of these, means, deviations and bins leave only under masks, inside sums over all sites."
    yield from _backbone(backbone)
    write_atomically(out / "description.json", description.model_dump_json(indent=2) + "\n")
    yield f"Wrote {out / 'description.json'}"
    if centres := site.centres():
        yield from _site_centres(*centres, out)
    elif release is None:
        yield _no_means(experiment)
    else:
        yield f"Means: {len(release.means)}"
        mixes = (_mix(y, release.layout) for y in release.means.y)
        yield from _first([f"  {number}: {mix}" for number, mix in enumerate(mixes, 1)])
        yield from _write_means(release.means, release.layout, out)
        if experiment.means.noise:
            yield f"Noise of standard deviation {experiment.means.noise} is added to them."
    yield "Every round: an update and the sums behind its scores, which only --epsilon covers."


def _under_a_budget(
    data: DataSource, policy: SitePolicy, experiment: Experiment, out: Path
) -> Iterator[str]:
    if not experiment.has_budget:
        wanted = pb.Budget(epsilon=policy.epsilon, delta=policy.delta)
        experiment = BudgetWanted({"this site": wanted}).applied_to(experiment)
    site = BudgetSite(data, policy, experiment, dry=True)
    description = site.describe()
    backbone = Backbones(experiment)(wanted_by([description], experiment))
    yield "Nothing has been sent or spent. Joining this experiment sends the following."
    yield from _description(description, unknown="numbers, or words too rare to name")
    yield "The count has noise, and the names are those that a noisy vote of the records supports."
    yield from _backbone(backbone)
    write_atomically(out / "description.json", description.model_dump_json(indent=2) + "\n")
    yield f"Wrote {out / 'description.json'}"
    yield from plan_of(site, experiment, backbone)


def _backbone(backbone: Backbone | None) -> Iterator[str]:
    if backbone:
        yield f"Pretrained model: {backbone.name}, which makes {backbone.width} features"


def _site_centres(layout: DataSchema, centres: Centres, out: Path) -> Iterator[str]:
    """Each centre, and then each signed sum as a row to rehearse, if the site were alone in it."""
    yield f"Added to other sites', under masks: {_centres(len(centres), len(centres.signed))}"
    y = centres.y[:, None] if layout.target else torch.eye(len(layout.classes))[centres.classes]
    labels = [layout.classes[index] for index in centres.classes] if layout.classes else ["all"]
    counts = zip(labels, centres.counts.tolist(), strict=False)
    yield from _first([f"  {label!r}: counts as {count} records" for label, count in counts])
    x, owners = centres.x, centres.signed_of
    roots = centres.counts[owners].sqrt().view(-1, *[1] * (x.dim() - 1))
    rows = torch.cat([x, x[owners] + centres.signed / roots])
    if layout.kind == "image":
        rows = rows.nan_to_num(0.0)
    if layout.kind != "text":
        yield from _write_means(Means(rows, torch.cat([y, y[owners]])), layout, out)


def _centres(count: int, signed: int) -> str:
    if not signed:
        return counted(count, "noisy class centre")
    return f"{counted(count, 'exact class centre')}, and {counted(signed, 'signed sum')}"


def _is_input(file: Path, experiment: Experiment) -> bool:
    """The user's own partition file may list records that this experiment leaves out."""
    with suppress(InputError):
        return pack_file(file)[0] == experiment.partition.indices
    return False


def _description(site: SiteDescription, unknown: str | None = None) -> Iterator[str]:
    yield f"Inputs: {site.summary}" + (f" of shape {site.shape}" if site.pixels else "")
    yield from ["  that are large enough for a pretrained model"] if site.photos else []
    yield from ["  in 16 bits, of which they use too few for 8 to do"] if site.deep else []
    yield f"Training records: {site.records}"
    if site.label:
        yield f"Label: {site.label!r}"
    if site.task == "regression":
        yield _labels(site.target)
    else:
        yield f"Classes: {listed(site.classes, len(site.classes)) or 'none'}"
    for index, scale in enumerate(site.scales):
        yield f"  {'channel' if site.kind == 'image' else 'input'} {index}: {_scale(scale)}"
    yield from ["Columns:"] if site.columns else []
    for column in site.columns:
        values = f"one of {listed(column.categories, len(column.categories))}"
        told = (
            values if column.categories else _scale(column.scale) if column.scale else "no values"
        )
        if unknown and column.kind == "empty":
            yield f"  {column.name!r}: {unknown}"
        else:
            yield f"  {column.name!r} ({column.kind}): {told}"
    if any(site.bins):
        yield "For quantiles, the means of sorted values in bins of equally many records:"
    names = [column.name for column in site.columns]
    for index, means in enumerate(site.bins):
        if means:
            yield f"  {_input(names, index)}: {', '.join(f'{mean:.10g}' for mean in means)}"


def _quantiles(schema: DataSchema) -> list[str]:
    names = [name for name, _ in schema.features]
    rows = [
        f"  {_input(names, index)}: {', '.join(f'{q:.6g}' for q in values[:: len(values) // 4])}"
        for index, values in enumerate(schema.quantiles)
        if values
    ]
    return ["Quantiles (lowest, quartiles, highest):", *_first(rows)] if rows else []


def _input(names: list[str], index: int) -> str:
    return repr(names[index]) if names else f"input {index}"


def _labels(target: Scale | None) -> str:
    return "Labels: numbers" + (f" of {_scale(target)}" if target else "")


def _scale(scale: Scale) -> str:
    return f"mean {scale[0]:.10g}, standard deviation {scale[1]:.10g}"


def _no_means(experiment: Experiment) -> str:
    if experiment.shares_means and experiment.method.layer:
        return f"Means: of the output of layer {experiment.method.layer!r}, anew in every round"
    return "Means: none"


def _mix(mean: Tensor, schema: DataSchema) -> str:
    """A mean label in words."""
    if schema.target:
        return f"mean label {float(mean):.6g}"
    ranked = sorted(zip(mean.tolist(), schema.classes, strict=True), key=lambda pair: -pair[0])
    parts = [f"{name!r} {share:.0%}" for share, name in ranked if share > 0]
    return ", ".join(parts[:6]) + (f" and {len(parts) - 6} more" if len(parts) > 6 else "")


def _first(rows: list[str]) -> list[str]:
    more = len(rows) - _ROWS_SHOWN
    return rows if more <= 0 else [*rows[:_ROWS_SHOWN], f"  and {more} more"]


def _write_means(means: Means, schema: DataSchema, out: Path) -> Iterator[str]:
    """A CSV row for each mean; images go to a PNG, in the same order."""
    for stale in ("means.csv", "means.png"):
        (out / stale).unlink(missing_ok=True)
    if not len(means):
        return
    header, values = [f"label={name}" for name in schema.classes], means.y
    if schema.target:
        header = [as_cell(schema.label or UNNAMED_LABEL)]
    if schema.kind == "image":
        write_atomically(out / "means.png", _contact_sheet(means.x, schema))
        yield f"Wrote {out / 'means.png'}"
    else:
        values = torch.cat([values, means.x.flatten(1)], dim=1)
        header += [
            as_cell(name if category is None else f"{name}={category}")
            for name, category in schema.features
        ] or [f"x{index}" for index in range(means.x[0].numel())]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(["" if math.isnan(v) else f"{v:.7g}" for v in row.tolist()] for row in values)
    write_atomically(out / "means.csv", text.getvalue())
    yield f"Wrote {out / 'means.csv'}"


def _contact_sheet(x: Tensor, schema: DataSchema) -> bytes:
    tiles = as_images(x, schema)
    count, (width, height) = len(tiles), tiles[0].size
    across = math.ceil(math.sqrt(count))
    size = (across * (width + 1) - 1, math.ceil(count / across) * (height + 1) - 1)
    sheet = Image.new("RGB", size, "white")
    for index, tile in enumerate(tiles):
        corner = (index % across * (width + 1), index // across * (height + 1))
        sheet.paste(tile, corner)
    zoom = max(1, min(_TILE_SIDE // max(height, width), 2000 // max(size)))
    return as_png(sheet.resize((size[0] * zoom, size[1] * zoom), Image.Resampling.NEAREST))
