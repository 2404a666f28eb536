"""A client's means: its groups, their averages, and the noise on them."""
