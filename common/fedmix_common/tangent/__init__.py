"""A model's logits together with their derivative along one direction."""

# Importing these registers their rules.
from fedmix_common.tangent import (  # noqa: F401
    affine,
    attention,
    batch_norm,
    layers,
    pooling,
    recurrent,
    tensors,
)
from fedmix_common.tangent.linearise import Lineariser

__all__ = ["Lineariser"]
