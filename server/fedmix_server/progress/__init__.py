"""What a run is doing, and what it has cost."""
