"""A model's logits together with their derivative along one direction."""

from fedmix_client.training.tangent.linearise import Lineariser, widen

__all__ = ["Lineariser", "widen"]
