"""The way from trained weights to the next model."""
