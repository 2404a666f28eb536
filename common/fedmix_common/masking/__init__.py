"""Masked sums: the coordinator learns a total, and no site's part of it."""

MIN_SITES = 3  # by default. Of two, each can subtract itself
