"""A model's logits together with their derivative along one direction."""

# Importing these registers their rules.
from fedmix_client.training.tangent import batch_norm, layers, recurrent, tensors  # noqa: F401
from fedmix_client.training.tangent.linearise import Lineariser, widen

__all__ = ["Lineariser", "widen"]
