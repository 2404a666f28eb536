"""A training step that is recorded once, checked, and then repeated without the model's Python."""

from fedmix_client.engines.replay.replayer import Replayer, Verdicts

__all__ = ["Replayer", "Verdicts"]
