"""What a client computes: means, losses and local training."""
