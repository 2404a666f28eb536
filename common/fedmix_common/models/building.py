"""An experiment's model: made under the seed, and checked against the data before training."""

from torch import nn
from torch.nn.parameter import is_lazy

from fedmix_common.data.schema import DataSchema
from fedmix_common.errors import FedmixError, InputError
from fedmix_common.experiment import Experiment
from fedmix_common.experiment.auto import choices_for, with_choices
from fedmix_common.experiment.learning import MIXING_METHODS, TABLE_MODELS
from fedmix_common.models.coverage import check_covered
from fedmix_common.models.derivative import lacks_derivative, warn_of_no_derivative
from fedmix_common.models.factories import ModelFactory, resolve_factory
from fedmix_common.models.head import Head
from fedmix_common.models.layers import example_batch, inspecting, mixable_layers, token_embedding
from fedmix_common.models.outputs import as_logits
from fedmix_common.models.table import TableModel
from fedmix_common.models.weights import load_weights
from fedmix_common.models.whole import WholeModel
from fedmix_common.seeds import derive_seed, seeded_torch
from fedmix_common.tasks import task_of


def build_model(
    experiment: Experiment, schema: DataSchema, factory: ModelFactory | None = None
) -> nn.Module:
    """Make the initial model. It never imports a custom one: the caller passes its `factory`."""
    experiment = with_choices(experiment, choices_for(experiment, schema))
    name = experiment.model.name
    if factory is None:
        if experiment.model.is_custom:
            raise InputError(
                f"The model {name} is custom code, which only this machine's owner can name. "
                "Pass it with --model FILE.py:NAME, or as model= in Python."
            )
        if (name == "lstm") != (schema.kind == "text"):
            advice = "lstm" if schema.kind == "text" else "mlp"
            raise InputError(f"{name} does not fit {schema.kind} data. Try model.name = {advice}.")
        factory = _own_factory(experiment, schema)
    if experiment.train.augment and schema.backbone and not schema.tuned:
        raise InputError("A head's features are computed once, so train.augment needs model.tune.")
    if experiment.train.augment and schema.kind != "image":
        raise InputError(f"train.augment crops and flips images, but this is {schema.kind} data.")
    if experiment.means.rehearse and schema.kind == "text":
        raise InputError("means.rehearse treats means as records, which text cannot be.")
    with seeded_torch(derive_seed(experiment.seed, "model")):
        try:
            model = factory(schema.input_shape, task_of(schema).outputs)
            _check_logits(model, name, schema)
        except FedmixError:
            raise
        except Exception as error:
            raise InputError(
                f"The model {name} does not fit inputs of shape {schema.input_shape} with "
                f"{len(schema.classes)} classes: {type(error).__name__}: {error}"
            ) from error
        _check_mixing(model, experiment, schema)
        if experiment.has_budget and not schema.tuned:  # a backbone stays in eval mode
            check_covered(model, example_batch(schema, model))
    if experiment.model.weights:
        load_weights(model, experiment.model.weights, task_of(schema).outputs)
    return model


def _own_factory(experiment: Experiment, schema: DataSchema) -> ModelFactory:
    name = experiment.model.name
    if schema.tuned:
        return lambda _shape, outputs: WholeModel(schema, outputs, experiment.model.tune)
    if schema.backbone:
        return lambda _shape, outputs: Head(schema, outputs)
    if name in TABLE_MODELS:
        return lambda _shape, outputs: TableModel(schema, outputs, name)
    if experiment.model.is_pretrained:
        raise InputError("The experiment names a pretrained model, but the data's schema has none.")
    return resolve_factory(name)


def _check_logits(model: object, name: str, schema: DataSchema) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} must return a torch.nn.Module, not {type(model).__name__}.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"The model {name} has no parameters to train.")
    x = example_batch(schema, model)
    with inspecting(model):
        output = model(x)  # this also gives lazy modules their weights
    wanted = (len(x), task_of(schema).outputs)
    if (found := tuple(as_logits(output).shape)) != wanted:
        raise InputError(
            f"The model {name} must return logits of shape (batch, classes), which is {wanted} "
            f"for {len(x)} records, but it returned {found}."
        )
    for key, tensor in model.state_dict(keep_vars=True).items():
        if is_lazy(tensor):
            raise InputError(
                f"The model {name} has a lazy layer that a pass in eval mode does not reach, so "
                f"{key} has no shape. Remove the layer, or give it its input size."
            )


def _check_mixing(model: nn.Module, experiment: Experiment, schema: DataSchema) -> None:
    x, method, mixed = example_batch(schema, model), experiment.method, None
    if layer := method.layer:
        if layer not in (names := mixable_layers(model, x)):
            raise InputError(
                f"method.layer = {layer!r} names no layer that can be mixed. "
                f"Choose from: {', '.join(names)}."
            )
        mixed = model.get_submodule(layer)
    elif schema.kind == "text" and method.name in MIXING_METHODS:
        mixed = token_embedding(model, x)
    expands = method.name == "fedmix" and method.lam and method.expand != "none"
    if expands and experiment.model.is_custom and lacks_derivative(model, mixed, x):
        warn_of_no_derivative()
