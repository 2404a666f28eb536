"""Named tensors as one buffer, and exact sums of them."""
