"""Named tensors as one buffer."""
