"""The built-in models, users' factories, and the layers at which a model can be mixed."""

from fedmix_common.models.building import build_model
from fedmix_common.models.factories import ModelFactory, resolve_factory
from fedmix_common.models.layers import mean_shape

__all__ = ["ModelFactory", "build_model", "mean_shape", "resolve_factory"]
