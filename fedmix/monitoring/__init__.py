"""Ways to watch a run: the terminal, a live page, Prometheus and TensorBoard."""
